// Both focal losses on logits such as [N, C, H, W], where each class is a plane and a row is a pixel.
//
// A thread takes a strip: 8 bytes' worth of rows. Neighbouring threads take neighbouring strips, so every access to a
// plane is coalesced. With many classes a team of threads shares the strip, a member taking every size-th class.
// Sigmoid streams through its classes. Softmax keeps them in shared memory between the passes that sum them and the
// pass that writes their gradient; each thread has its own slots there, so no barrier guards them.
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 128, kStripBytes = 8, kClassesPerThread = 32, kLoadsAtOnce = 4, kBlocksPerMultiprocessor = 64;

template <class T>
constexpr int kStripRows = kStripBytes / sizeof(T);

struct Tiling {
  int teamShift;
  int64_t tiles;
  Divider<int64_t> byInner;
};

// Packed says that a strip's rows are neighbours in one plane, and aligned, so that one access moves them. Otherwise
// they are as many rows apart as the block has teams, and move one by one.
template <class T, bool Packed>
struct Strip {
  using W = Wide<T>;
  static constexpr int N = kStripRows<T>;
  using Unit = Pack<T, N>;

  // Those past the end stand on the last rows, which they read but never write.
  int64_t rows[N], starts[N];
  bool exists[N];
  // -1 for a row that is ignored or does not exist.
  int32_t labels[N];

  WS_DEVICE Strip(const FocalProblem& op, const Tiling& tiling, const Team<kThreads>& team, int64_t tile) {
    const int teams = kThreads >> tiling.teamShift;
    const int64_t first = tile * teams * N + team.index * (Packed ? N : 1);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (Packed && j > 0) {
        exists[j] = exists[0], rows[j] = rows[0] + j, starts[j] = starts[0] + j;
      } else {
        exists[j] = first + j * teams < op.rows;
        rows[j] = exists[j] ? first + j * teams : op.rows - (Packed ? N : 1);
        starts[j] = rows[j] + tiling.byInner(rows[j]).quotient * op.inner * (op.classes - 1);
      }
    }
  }

  WS_DEVICE void readLabels(const FocalProblem& op) {
    int64_t given[N];
    gather(Integers{}, op.labels.values, rows, given);
#pragma unroll
    for (int j = 0; j < N; ++j) labels[j] = op.checked(exists[j] ? given[j] : -1, rows[j]);
  }

  // Whether row j's label is among this member's classes.
  WS_DEVICE bool hasLabelClass(const Team<kThreads>& team, int j) const {
    return labels[j] >= 0 && (labels[j] & (team.size - 1)) == team.member;
  }

  // `plane` is an array's start, moved on by a class.
  WS_DEVICE Unit load(const T* plane) const {
    if constexpr (Packed) {
      return Unit::load(plane + starts[0]);
    } else {
      T values[N];
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = plane[starts[j]];
      return Unit::of(values);
    }
  }

  template <class Out>
  WS_DEVICE void store(Out* plane, const W (&values)[N]) const {
    if constexpr (Packed) {
      Pack<Out, N>::of(values).store(plane + starts[0], exists[0] ? N : 0);
    } else {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (exists[j]) plane[starts[j]] = convert<Out>(values[j]);
      }
    }
  }

  // Whether `column` is row j's label, or the row is ignored. Written so that it takes one instruction.
  WS_DEVICE bool isLabelOrIgnored(int j, int column) const { return ((column ^ labels[j]) & ~(labels[j] >> 31)) == 0; }

  // Calls visit(column, plane, unit) for this member's classes. `plane` is the class's offset in an array.
  template <class Visit>
  WS_DEVICE void forEachClass(const FocalProblem& op, const Team<kThreads>& team, Visit visit) const {
    const int64_t step = team.size * op.inner;
    int64_t plane = team.member * op.inner;
#pragma unroll 1
    for (int first = team.member; first < int(op.classes); first += kLoadsAtOnce * team.size) {
      const auto has = [&](int i) { return i == 0 || first + i * team.size < int(op.classes); };
      Unit units[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) units[i] = load(op.logits.as<T>() + (has(i) ? plane + i * step : plane));
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i, plane += step) {
        if (has(i)) visit(first + i * team.size, plane, units[i]);
      }
    }
  }
};

// Each of these solves a member's classes of a strip, and returns their loss times kSumScale.

// For any settings.
template <class T, bool Packed, class W>
WS_DEVICE W solveSigmoidStrip(const SigmoidFocal& op, const Team<kThreads>& team, const Strip<T, Packed>& strip,
                              W gradFactor) {
  constexpr int N = kStripRows<T>;
  W weights[N], sum = 0;
#pragma unroll
  for (int j = 0; j < N; ++j) weights[j] = op.rowWeight<W>(strip.rows[j], strip.labels[j]);
  strip.forEachClass(op, team, [&](int column, int64_t plane, const Pack<T, N>& logits) {
    W upstream[N] = {}, losses[N], grads[N];
    if (op.upstream) gather(Floats{}, op.upstream.from(plane), strip.starts, upstream);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const W factor = op.upstream ? gradFactor * upstream[j] : gradFactor;
      const auto term = op.solveElement<false>(convert<W>(logits[j]), column == strip.labels[j], weights[j], factor);
      losses[j] = strip.labels[j] < 0 ? W(0) : term.loss;
      grads[j] = strip.labels[j] < 0 ? W(0) : term.slope;
      sum += kSumScale<W> * losses[j];
    }
    if (!op.reduced) strip.store(op.loss.as<W>() + plane, losses);
    if (op.grad) strip.store(op.grad.as<T>() + plane, grads);
  });
  return sum;
}

// For the reduced loss with γ = 2. As in sigmoid.cu, the loop takes every element for a negative, and sees -∞ in place
// of a positive or an ignored row. The member that has a positive's class solves it first, and stores it last.
template <bool WithGrad, class T, bool Packed, class W>
WS_DEVICE W solvePlainSigmoidStrip(const SigmoidFocal& op, const Team<kThreads>& team, const Strip<T, Packed>& strip,
                                   W gradFactor) {
  constexpr int N = kStripRows<T>;
  const auto hasPositive = [&](int j) { return strip.hasLabelClass(team, j) && strip.labels[j] < int(op.classes); };
  T positives[N];
  W lossWeights[N], gradWeights[N], sum = 0;
#pragma unroll
  for (int j = 0; j < N; ++j)
    positives[j] = hasPositive(j) ? op.logits.as<T>()[strip.starts[j] + strip.labels[j] * op.inner] : T{};
#pragma unroll
  for (int j = 0; j < N; ++j) {
    const W weight = op.rowWeight<W>(strip.rows[j], strip.labels[j]);
    const auto term = op.solveElement<true>(convert<W>(positives[j]), true, weight, gradFactor);
    if (hasPositive(j)) sum += kSumScale<W> * term.loss;
    positives[j] = convert<T>(term.slope);
    lossWeights[j] = weight * op.negativeAlpha.as<W>() * kSumScale<W>;
    gradWeights[j] = weight * op.negativeAlpha.as<W>() * gradFactor;
  }
  strip.forEachClass(op, team, [&](int column, int64_t plane, const Pack<T, N>& logits) {
    W values[N];
    logits.widen(values);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const auto term = sigmoidFocalTerm<true>(strip.isLabelOrIgnored(j, column) ? W(-INFINITY) : values[j], W(2));
      sum += lossWeights[j] * term.loss;
      values[j] = gradWeights[j] * term.slope;
    }
    if (WithGrad) strip.store(op.grad.as<T>() + plane, values);
  });
#pragma unroll
  for (int j = 0; j < N; ++j) {
    if (WithGrad && hasPositive(j)) op.grad.as<T>()[strip.starts[j] + strip.labels[j] * op.inner] = positives[j];
  }
  return sum;
}

template <class T, bool Packed, bool Plain>
__global__ void __launch_bounds__(kThreads) sigmoidFocalPlanes(SigmoidFocal op, Tiling tiling, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  const Team<kThreads> team(tiling.teamShift, true);
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    Strip<T, Packed> strip(op, tiling, team, tile);
    strip.readLabels(op);
    if constexpr (!Plain)
      sum += solveSigmoidStrip(op, team, strip, gradFactor);
    else if (op.grad)
      sum += solvePlainSigmoidStrip<true>(op, team, strip, gradFactor);
    else
      sum += solvePlainSigmoidStrip<false>(op, team, strip, gradFactor);
  }
  if (op.reduced) total.add(op, sum);
}

// Calls kernelFor(tag, packed) for the kernel to launch.
template <class Op, class KernelFor>
void launchStrips(Stream& stream, const Op& op, bool cachesLogits, KernelFor kernelFor) {
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    constexpr int N = kStripRows<WS_TYPE(tag)>;
    const int teamShift = shiftToSplit(op.classes, kClassesPerThread);
    const Tiling tiling{teamShift, divideUp(op.rows, (kThreads >> teamShift) * N), Divider<int64_t>(op.inner)};
    const GridTotal total(stream, cappedBlocks(stream, tiling.tiles, kBlocksPerMultiprocessor));
    const int sharedBytes = cachesLogits ? int(divideUp(op.classes, 1 << teamShift)) * kThreads * kStripBytes : 0;
    const bool packed = op.inner % N == 0 && isAligned(op.logits.data, kStripBytes) &&
                        isAligned(op.grad.data, kStripBytes) && (op.reduced || isAligned(op.loss.data));
    dispatchFlag(packed, [&](auto flag) {
      // A strip of one row is always packed.
      const auto kernel = kernelFor(tag, std::bool_constant < decltype(flag)::value || N == 1 > {});
      launch(stream, kernel, {total.blocks, kThreads, sharedBytes}, op, tiling, total);
    });
    if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
  });
}

}  // namespace

void launchOnPlanes(Stream& stream, const SigmoidFocal& op) {
  const bool plain = op.gamma.wide == 2 && op.reduced && !op.upstream;
  launchStrips(stream, op, false, [&](auto tag, auto packed) {
    constexpr bool kPacked = decltype(packed)::value;
    return plain ? sigmoidFocalPlanes<WS_TYPE(tag), kPacked, true> : sigmoidFocalPlanes<WS_TYPE(tag), kPacked, false>;
  });
}

}  // namespace warpstep::cuda
