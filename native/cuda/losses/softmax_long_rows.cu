// The softmax focal loss on long rows, with a block for each. As much of the row as fits waits in shared memory between
// the pass that sums it and the pass that writes its gradient; the rest is read twice, the second time partly from L2.
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

// Tuned on an H200. Many blocks that come and go beat one wave that fetches ahead.
constexpr int kMostThreads = 1024, kUnroll = 4, kPacksPerThread = 13, kBlocksPerMultiprocessor = 96;

// A row is cut into packs that are aligned in the gradient. The few elements before and after them get a thread each.
// Pack p belongs to thread p modulo the block, in shared memory too, so no barrier guards it. InPhase says that the
// packs are aligned in the logits as well.
template <class T, bool InPhase>
struct Row {
  static constexpr int N = kPackLength<T>;
  const T* x;
  T* grad;
  // The elements before the first pack, the packs, and how many of those are in shared memory.
  int head, packs, cached;

  WS_DEVICE Row(const SoftmaxFocal& op, int64_t index, int cachePacks)
      : x(op.logitsOf<T>(index * op.classes, index)), grad(op.gradOf<T>(index * op.classes, index)) {
    head = (N - Window<N, int>(op.grad ? grad : x, 0).lead) % N;
    packs = (int(op.classes) - head) / N;
    cached = min(packs, cachePacks);
  }

  WS_DEVICE int singleColumn() const { return threadIdx.x + (int(threadIdx.x) < head ? 0 : packs * N); }
  WS_DEVICE static T* slot(int pack) { return reinterpret_cast<T*>(dynamicShared() + pack); }

  WS_DEVICE void startCaching() const {
    if constexpr (InPhase) {
      for (int pack = threadIdx.x; pack < cached; pack += blockDim.x)
        __pipeline_memcpy_async(slot(pack), x + head + pack * N, kPackBytes);
    } else {
      read<false>(0, cached, [](int pack, const Pack<T>& logits) { logits.storeShared(slot(pack)); });
    }
  }

  // Visits this thread's packs from `begin` to `end`, in global memory.
  template <bool Backwards, class Visit>
  WS_DEVICE void read(int begin, int end, Visit visit) const {
    const int threads = blockDim.x, first = begin + ((threadIdx.x - begin) & (threads - 1));
    const int last = end - 1 - ((end - 1 - threadIdx.x) & (threads - 1)), step = Backwards ? -threads : threads;
    const auto has = [&](int pack) { return Backwards ? pack >= first : pack < end; };
    for (int base = Backwards ? last : first; has(base); base += kUnroll * step) {
      Pack<T> loaded[kUnroll];
#pragma unroll
      for (int i = 0; i < kUnroll; ++i)
        loaded[i] = Pack<T>::template load<InPhase>(x + head + (base + i * step) * N, has(base + i * step) ? N : 0);
#pragma unroll
      for (int i = 0; i < kUnroll; ++i) {
        if (has(base + i * step)) visit(base + i * step, loaded[i]);
      }
    }
  }
};

template <class T, bool InPhase>
__global__ void __launch_bounds__(sizeof(T) == 8 ? kMostThreads / 2 : kMostThreads)
    softmaxFocalLongRows(SoftmaxFocal op, int cachePacks, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  constexpr int N = kPackLength<T>;
  const W gradFactor = op.gradFactor<W>();
  double sum = 0;
  for (int64_t index = blockIdx.x; index < op.rows; index += gridDim.x) {
    const Row<T, InPhase> row(op, index, cachePacks);
    row.startCaching();
    const int32_t label = op.labelOf(index);
    const int single = row.singleColumn();
    const bool hasSingle = single < int(op.classes);
    const T rawLabelValue = row.x[max(label, 0)], rawSingle = row.x[hasSingle ? single : 0];
    const int labelPack = label >= row.head ? (label - row.head) / N : -1, labelPlace = (label - row.head) & (N - 1);
    const bool ownsLabel = labelPack >= 0 && labelPack < row.packs && (labelPack & (blockDim.x - 1)) == threadIdx.x;

    ExpSum<W> others;
    const auto add = [&](const Pack<T>& logits, int hidden) {
      W values[N];
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = j == hidden ? W(-INFINITY) : convert<W>(logits[j]);
      others.add(values);
    };
    row.template read<false>(row.cached, row.packs, [&](int pack, const Pack<T>& logits) {
      add(logits, pack == labelPack ? labelPlace : -1);
    });
    finishStaging();
    if (ownsLabel && labelPack < row.cached) row.slot(labelPack)[labelPlace] = convert<T>(-INFINITY);
    // The compiler takes a pack and an element for different memory, and could move the loads above that store.
    asm volatile("" ::: "memory");
#pragma unroll 2
    for (int pack = threadIdx.x; pack < row.cached; pack += blockDim.x) add(Pack<T>::load(row.slot(pack)), -1);
    if (hasSingle && single != label) others.add({convert<W>(rawSingle)});

    // The barrier in reduceBlock also keeps a gradient written in place from reaching the label's logit before all have
    // read it.
    others = reduceBlock(others);
    const W labelValue = convert<W>(rawLabelValue), largest = fmax(others.max, labelValue);
    const auto solved = label >= 0
                            ? op.solveRow<W>(index, label, labelValue, largest, others.relativeTo(largest), gradFactor)
                            : SoftmaxRow<W>{};
    if (threadIdx.x == 0) sum += double(kSumScale<W>) * solved.loss;
    if (threadIdx.x == 0 && !op.reduced) op.loss.as<W>()[index] = solved.loss;

    const auto writeAll = [&](auto gradientOf) {
      const auto write = [&](int pack, const Pack<T>& logits) {
        W values[N];
#pragma unroll
        for (int j = 0; j < N; ++j) values[j] = gradientOf(convert<W>(logits[j]));
        Pack<T>::of(values).store(row.grad + row.head + pack * N);
      };
      row.template read<true>(row.cached, row.packs, write);
#pragma unroll 2
      for (int pack = threadIdx.x; pack < row.cached; pack += blockDim.x) write(pack, Pack<T>::load(row.slot(pack)));
      if (ownsLabel) row.grad[label] = convert<T>(solved.label);
      if (hasSingle) row.grad[single] = convert<T>(single == label ? solved.label : gradientOf(convert<W>(rawSingle)));
    };
    if (op.grad && label >= 0 && !op.givenProbabilities)
      writeAll([&](W x) { return solved.other * fast::exp(x - largest); });
    else if (op.grad)
      writeAll([&](W x) { return label >= 0 ? solved.other * x : W(0); });
  }
  if (op.reduced) total.add(op, sum);
}

template <class T, bool InPhase>
void launchLongRows(Stream& stream, const SoftmaxFocal& op) {
  constexpr int kReservedBytes = 2048;
  const auto kernel = softmaxFocalLongRows<T, InPhase>;
  const Properties& gpu = stream.properties();
  const int mostBytes = gpu.sharedBytesPerBlock - kReservedBytes;
  const int64_t packs = op.classes / kPackLength<T>;
  const int cachePacks = int(std::min<int64_t>(packs, mostBytes / kPackBytes));
  if (cachePacks * kPackBytes > kDefaultSharedBytes - kReservedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, mostBytes));
  }
  const int threads =
      powerOfTwoAtLeast(packs / kPacksPerThread, kWarp, sizeof(T) == 8 ? kMostThreads / 2 : kMostThreads);
  const GridTotal total(stream, cappedBlocks(stream, op.rows, kBlocksPerMultiprocessor));
  launch(stream, kernel, {total.blocks, threads, cachePacks * kPackBytes}, op, cachePacks, total);
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::SoftmaxFocal::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (!hasHardLabels()) return launchSoftTargets(stream, *this);
  const bool hasGaps = logitGap + gradGap > 0;
  if (inner > 1 ? launchOnPlanes(stream, *this) : !hasGaps && launchOnShortRows(stream, *this)) return;
  if (inner > 1 || classes < kPackBytes) return launchSoftTargets(stream, *this);
  const int64_t distance = grad.as<char>() - logits.as<char>(), drift = (gradGap - logitGap) * sizeOf(logits.dtype);
  const bool inPhase = !grad || (distance % kPackBytes == 0 && drift % kPackBytes == 0);
  dispatch(Floats{}, logits.dtype, [&](auto tag) {
    dispatchFlag(inPhase, [&](auto phase) { launchLongRows<WS_TYPE(tag), decltype(phase)::value>(stream, *this); });
  });
}
