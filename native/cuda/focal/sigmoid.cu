// One read of the logits and one write of the gradient. With 16-bit logits it is bound by instructions as much as by
// memory, so the common case has a variant with nothing else in its loop.
#include "core/ops/focal.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

// One branch on the dtype for all the loads, so that they are in flight together.
template <int Count, class... Types>
WS_DEVICE void loadLabels(TypeList<Types...>, const Dense& labels, const int64_t (&rows)[Count], int64_t (&values)[Count]) {
  const auto loadAll = [&](auto* typed) {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] = typed[rows[i]];
    return true;
  };
  (void)((labels.dtype == dtypeOf<Types>() && loadAll(labels.as<const Types>())) || ...);
}

// A row, as the elements of one pack see it.
template <class W>
struct RowTerms {
  bool ignored;
  int positive;  // the label's place in the pack, if it is there
  W positiveWeight, negativeWeight;

  WS_DEVICE RowTerms(const SigmoidFocal& op, int64_t rawLabel, int64_t row, int firstColumn, W alpha, W oneMinusAlpha) {
    const int32_t label = op.checked(rawLabel, row, FaultKind::SigmoidLabel);
    const W weight = op.weightOf<W>(label);
    ignored = label < 0;
    positive = label < 0 || label == op.classes ? -1 : label - firstColumn;
    positiveWeight = weight * alpha;
    negativeWeight = weight * oneMinusAlpha;
  }
};

struct Columns {
  Divider<int64_t> far;
  Divider<int32_t> near;
};

// Simple: every pack is aligned and within one row, the loss is reduced and there is no upstream tensor. Otherwise a
// pack may reach into a second row.
template <class T, int N, bool Squared, bool Simple, int Unroll>
__global__ void __launch_bounds__(kBlock) sigmoidFocal(SigmoidFocal op, Window<N> window, Columns columns, GridTotal total) {
  using W = Wide<T>;
  constexpr int kRows = Simple ? 1 : 2;
  const W gamma = Squared ? W(2) : W(op.gamma), alpha = W(op.alpha), oneMinusAlpha = W(1 - op.alpha), gradFactor = op.gradFactor<W>();
  const int classes = columns.near.divisor;
  W sum = 0;
  for (int64_t base = int64_t(blockIdx.x) * kBlock * Unroll; base < window.packs(); base += int64_t(gridDim.x) * kBlock * Unroll) {
    const int64_t tileFirst = window.template span<Simple>(base).first;
    const auto [tileRow, tileColumn] = columns.far(tileFirst);
    Pack<T, N> logits[Unroll];
    int firstColumns[Unroll];
    int64_t rows[Unroll * kRows], labels[Unroll * kRows];
#pragma unroll
    for (int i = 0; i < Unroll; ++i) {
      const auto span = window.template span<Simple>(base + i * kBlock + threadIdx.x);
      logits[i] = Pack<T, N>::template load<Simple>(op.logits.as<T>() + span.first, span.count);
      const auto [row, column] = columns.near(int(tileColumn) + (span.count > 0 ? int(span.first - tileFirst) : 0));
      firstColumns[i] = column;
      rows[i * kRows] = tileRow + row;
      if (!Simple) rows[i * kRows + kRows - 1] = tileRow + row + (column + span.count > classes);
    }
    loadLabels(Integers{}, op.labels, rows, labels);

    W tileSum = 0;
#pragma unroll
    for (int i = 0; i < Unroll; ++i) {
      const auto span = window.template span<Simple>(base + i * kBlock + threadIdx.x);
      if (span.count == 0) break;
      const int last = i * kRows + kRows - 1, secondRowFrom = classes - firstColumns[i];
      const RowTerms<W> one(op, labels[i * kRows], rows[i * kRows], firstColumns[i], alpha, oneMinusAlpha);
      const RowTerms<W> two = Simple ? one : RowTerms<W>(op, labels[last], rows[last], -secondRowFrom, alpha, oneMinusAlpha);
      W losses[N] = {}, grads[N] = {};
      if (!Simple || !one.ignored) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
          const bool second = !Simple && j >= secondRowFrom;
          const bool positive = j == one.positive || (!Simple && j == two.positive);
          const W x = convert<W>(logits[i][j]);
          const auto term = sigmoidFocalTerm<Squared>(positive ? -x : x, gamma);
          const W weight = second ? (positive ? two.positiveWeight : two.negativeWeight) : (positive ? one.positiveWeight : one.negativeWeight);
          const bool counts = Simple || (j < span.count && !(second ? two.ignored : one.ignored));
          losses[j] = counts ? weight * term.loss : W(0);
          grads[j] = counts ? weight * (positive ? -gradFactor : gradFactor) * term.slope : W(0);
          tileSum += losses[j];
        }
      }
      if (!Simple && op.upstream) {
#pragma unroll
        for (int j = 0; j < N; ++j) {
          if (j < span.count && !(j >= secondRowFrom ? two.ignored : one.ignored)) grads[j] *= op.upstreamAt<W>(span.first + j);
        }
      }
      if (!Simple && !op.reduced) Pack<W, N>::of(losses).template store<false>(op.loss.as<W>() + span.first, span.count);
      if (op.grad) Pack<T, N>::of(grads).template store<Simple>(op.grad.as<T>() + span.first, span.count);
    }
    sum += tileSum;
  }
  if (op.reduced) total.add(op, sum);
}

// Packs shrink until none can span three rows.
template <class T, int N>
void launchSigmoid(Stream& stream, const SigmoidFocal& op) {
  if constexpr (N > 2) {
    if (op.classes + 1 < N) return launchSigmoid<T, N / 2>(stream, op);
  }
  const T* leading = op.grad ? op.grad.as<T>() : op.reduced ? op.logits.as<T>() : nullptr;
  const Window<N> window(leading, op.rows * op.classes);
  const bool simple = op.reduced && !op.upstream && op.classes % N == 0 && window.isWhole() && isAligned(op.logits.data, N * sizeof(T));
  const auto run = [&](auto kernel, int unroll) {
    const GridTotal total(stream, cappedBlocks(stream, divideUp(window.packs(), kBlock * unroll), tune("T_SIG_CAP", 64)));
    launch(stream, kernel, {total.blocks}, op, window, Columns{Divider<int64_t>(op.classes), Divider<int32_t>(op.classes)}, total);
    if (op.reduced) total.finish(stream, static_cast<const FocalProblem&>(op));
  };
  dispatchFlag(op.gamma == 2, [&](auto squared) {
    constexpr bool kSquared = decltype(squared)::value;
    if (!simple) return run(sigmoidFocal<T, N, kSquared, false, 2>, 2);
    if (tune("T_SIG_U", 4) == 2) return run(sigmoidFocal<T, N, kSquared, true, 2>, 2);
    run(sigmoidFocal<T, N, kSquared, true, 4>, 4);
  });
}

struct CountResult {
  float* out;
  WS_DEVICE void storeTotal(double total) const { *out = float(total); }
};

__global__ void countPositives(CountPositives op, GridTotal total) {
  int64_t positives = 0;
  for (int64_t i = int64_t(blockIdx.x) * kBlock + threadIdx.x; i < op.count; i += int64_t(gridDim.x) * kBlock) positives += op.isPositive(i);
  total.add(CountResult{op.out.as<float>()}, positives);
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void SigmoidFocal::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, logits.dtype, [&](auto tag) { cuda::launchSigmoid<WS_TYPE(tag), cuda::kPackLength<WS_TYPE(tag)>>(stream, *this); });
}

void CountPositives::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const GridTotal total(stream, cappedBlocks(stream, divideUp(count, 4 * kBlock), 8));
  launch(stream, countPositives, {total.blocks}, *this, total);
  total.finish(stream, CountResult{out.as<float>()});
}

}  // namespace warpstep
