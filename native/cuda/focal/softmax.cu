// Long rows, a block for each. As much of the row as fits waits in shared memory between the pass that sums it and the
// pass that writes its gradient; the rest is read twice, the second time mostly from L2.
#include <cuda_pipeline.h>

#include "cuda/focal/softmax.h"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kMostThreads = 512, kUnroll = 4;

// Σ exp(x - max). The maximum starts finite so that masked classes never meet ∞ - ∞.
template <class W>
struct ExpSum {
  W max = -fast::kLargest<W>, sum = 0;

  WS_DEVICE W about(W higher) const { return sum * fast::exp(max - higher); }

  template <int N>
  WS_DEVICE void add(const W (&values)[N]) {
    W higher = max;
#pragma unroll
    for (const W value : values) higher = fmax(higher, value);
    sum = about(higher);
    max = higher;
#pragma unroll
    for (const W value : values) sum += fast::exp(value - max);
  }

  WS_DEVICE ExpSum operator+(ExpSum other) const {
    const W higher = fmax(max, other.max);
    // The same expression in both lanes of an exchange, so that both round alike.
    const ExpSum &low = max < other.max ? *this : other, &high = max < other.max ? other : *this;
    return {higher, low.about(higher) + high.sum};
  }
};

// A thread touches only its own packs of the cache, so no barrier guards it.
template <class T>
struct Row {
  static constexpr int N = kPackLength<T>;
  using Span = typename Window<N, int>::Span;
  const T* x;
  Window<N, int> window;
  int cached;
  uint4* cache;

  WS_DEVICE Pack<T> fromMemory(Span span) const { return Pack<T>::template load<false>(x + span.first, span.count); }

  WS_DEVICE void startCaching() const {
    const bool inPhase = isAligned(x - window.lead);
    const int firstWhole = window.lead > 0, endOfWhole = (window.lead + window.size) / N;
    const auto* packs = reinterpret_cast<const uint4*>(x - window.lead);
    for (int pack = threadIdx.x; inPhase && pack < min(cached, endOfWhole); pack += blockDim.x) {
      if (pack >= firstWhole) __pipeline_memcpy_async(cache + pack, packs + pack, kPackBytes);
    }
    __pipeline_commit();
    const auto keep = [&](int pack, const Pack<T>& values) { values.store(reinterpret_cast<T*>(cache + pack)); };
    if (!inPhase) return forEachFromMemory(0, cached, keep);
    if (firstWhole && threadIdx.x == 0) keep(0, fromMemory(window.span(0)));
    if (endOfWhole < cached && (endOfWhole & (blockDim.x - 1)) == threadIdx.x) keep(endOfWhole, fromMemory(window.span(endOfWhole)));
  }

  template <class Visit>
  WS_DEVICE void forEachFromMemory(int begin, int end, Visit visit) const {
    for (int base = begin + threadIdx.x; base < end; base += kUnroll * blockDim.x) {
      Pack<T> packs[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        const int pack = base + i * blockDim.x;
        packs[i] = fromMemory(pack < end ? window.span(pack) : Span{0, 0});
      }
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (base + i * int(blockDim.x) < end) visit(base + i * blockDim.x, packs[i]);
      }
    }
  }

  template <class Visit>
  WS_DEVICE void forEachPack(Visit visit) const {
    forEachFromMemory(cached, window.packs(), visit);
    __pipeline_wait_prior(0);
#pragma unroll 2
    for (int pack = threadIdx.x; pack < cached; pack += blockDim.x) visit(pack, Pack<T>::load(reinterpret_cast<const T*>(cache + pack)));
  }
};

template <class T>
__global__ void __launch_bounds__(kMostThreads, sizeof(T) == 8 ? 1 : 2) softmaxFocalLongRows(SoftmaxFocal op, int cachePacks, GridTotal total) {
  using W = Wide<T>;
  constexpr int N = kPackLength<T>;
  extern __shared__ uint4 cache[];
  double sum = 0;
  for (int64_t index = blockIdx.x; index < op.rows; index += gridDim.x) {
    const T* x = op.logits.as<T>() + index * op.classes;
    T* grad = op.grad.as<T>() + index * op.classes;
    const Window<N, int> window(op.grad ? grad : x, int(op.classes));
    const Row<T> row{x, window, min(cachePacks, window.packs()), cache};
    row.startCaching();
    const int32_t label = op.checked(op.rawLabel(index), index, FaultKind::SoftmaxLabel);
    const W labelValue = label >= 0 ? convert<W>(x[label]) : W(0), gradFactor = op.gradFactor<W>();
    const int labelPack = (label + window.lead) / N, lastPack = window.packs() - 1;
    const auto isSpecial = [&](int pack) { return pack == labelPack || pack == 0 || pack == lastPack; };

    ExpSum<W> others;
    row.forEachPack([&](int pack, const Pack<T>& logits) {
      W values[N];
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = convert<W>(logits[j]);
      if (isSpecial(pack)) {
        const auto span = window.span(pack);
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = j >= span.count || span.first + j == label ? W(-INFINITY) : values[j];
      }
      others.add(values);
    });
    // Its barrier also keeps a gradient written in place from reaching the label's logit before all have read it.
    others = reduceBlock(others);
    const W max = fmax(others.max, labelValue);
    const auto solved = label >= 0 ? op.solveRow<W>(index, label, labelValue, max, others.about(max), gradFactor) : SoftmaxRow<W>{};
    sum += threadIdx.x == 0 ? solved.loss : W(0);
    if (threadIdx.x == 0 && !op.reduced) op.loss.as<W>()[index] = solved.loss;
    if (!op.grad) continue;

    row.forEachPack([&](int pack, const Pack<T>& logits) {
      W values[N] = {};
      if (label >= 0 && op.givenProbabilities) {
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = solved.other * convert<W>(logits[j]);
      } else if (label >= 0) {
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = solved.other * fast::exp(convert<W>(logits[j]) - max);
      }
      if (!isSpecial(pack)) return Pack<T>::of(values).store(grad + (pack * N - window.lead));
      const auto span = window.span(pack);
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = span.first + j == label ? solved.label : values[j];
      Pack<T>::of(values).template store<false>(grad + span.first, span.count);
    });
  }
  if (op.reduced) total.add(op, sum);
}

template <class T>
void launchLongRows(Stream& stream, const SoftmaxFocal& op) {
  // Two blocks share a multiprocessor, so that one reads while the other writes.
  constexpr int kReservedBytes = 2048;
  const Properties& gpu = stream.properties();
  const int mostBytes = std::min(gpu.sharedBytesPerMultiprocessor / tune("T_LONG_DIV", 2), gpu.sharedBytesPerBlock) - kReservedBytes;
  const int64_t packs = divideUp(op.classes, kPackLength<T>) + 1;
  const int cachePacks = int(std::min<int64_t>(packs, mostBytes / kPackBytes));
  if (cachePacks * kPackBytes > kDefaultSharedBytes - kReservedBytes) {
    check(cudaFuncSetAttribute(softmaxFocalLongRows<T>, cudaFuncAttributeMaxDynamicSharedMemorySize, mostBytes));
  }
  const GridTotal total(stream, cappedBlocks(stream, op.rows, tune("T_LONG_CAP", 128)));
  const int threads = powerOfTwoAtLeast(packs / tune("T_LONG_PER", 10), kWarp, kMostThreads);
  launch(stream, softmaxFocalLongRows<T>, {total.blocks, threads, cachePacks * kPackBytes}, op, cachePacks, total);
  if (op.reduced) total.finish(stream, static_cast<const FocalProblem&>(op));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::SoftmaxFocal::runOnCuda(cuda::Stream& stream) const {
  if (cuda::softmaxFocalByWarps(stream, *this)) return;
  dispatch(Floats{}, logits.dtype, [&](auto tag) { cuda::launchLongRows<WS_TYPE(tag)>(stream, *this); });
}
