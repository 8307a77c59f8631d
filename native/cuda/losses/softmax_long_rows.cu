// The softmax focal loss on long rows, with labels that may be smoothed. A block takes a row, or its piece of one that
// a cluster shares, and the threads take its packs in turn. The few elements at the edges, and those of the label's
// pack, get a thread each, which keeps every test for them out of the loops.
//
// The loss alone streams through the row. For a gradient, as much of the piece as fits is copied to shared memory, and
// summed as it arrives; the rest is read twice, the second time backwards, while its end is still in L2.
#include "cuda/kernel/total.cuh"
#include "cuda/losses/labelled_row.cuh"
#include "cuda/losses/row_pieces.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kCopyGroups = 8, kUsualMostThreads = 512;
template <class T>
constexpr int kMostThreads = sizeof(T) == 8 ? kUsualMostThreads : 1024;
// float64 is bound by its arithmetic, which is long enough to hide fewer loads.
template <class T>
constexpr int kBatchOf = sizeof(T) == 8 ? 2 : 4;

// Whether there is a gradient, and whether its packs are aligned where those of the logits are.
enum class Gradient { None, InPhase, OutOfPhase };

// Up to kBatch of one thread's packs, whose loads are in flight together.
template <class T>
struct Batch {
  static constexpr int kBatch = kBatchOf<T>;
  Pack<T> packs[kBatch];
  bool has[kBatch];
  int first, step;

  // Calls visit(pack's number, pack).
  template <class Visit>
  WS_DEVICE void forEach(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (has[i]) visit(first + i * step, packs[i]);
    }
  }
};

// A thread's share of a piece that is cut into the packs of `array`. Warps take whole cache lines of it.
template <class T>
struct Share : PackCut<T> {
  static constexpr int N = kPackLength<T>, kBatch = kBatchOf<T>;
  int lead, labelPack = -1;

  WS_DEVICE Share(const T* array, int length) : PackCut<T>(array, length), lead(packsIntoLine(array + this->head)) {}

  // The column that this thread takes alone, or -1.
  WS_DEVICE int single() const {
    const int inPack = int(threadIdx.x) - this->edges;
    return inPack < 0                     ? this->edgeColumn(threadIdx.x)
           : labelPack >= 0 && inPack < N ? this->head + labelPack * N + inPack
                                          : -1;
  }

  // Visits the packs from `begin` to `end`, but for the label's. Aligned says that they are aligned in `logits` too.
  template <bool Aligned, bool Backwards, class Before, class Visit>
  WS_DEVICE void forEachBatch(const T* logits, int begin, int end, Before before, Visit visit) const {
    const int thread = threadIdx.x, step = Backwards ? -blockDim.x : blockDim.x;
    int first = Backwards ? ((end - 1 + lead) | (kPacksPerLine - 1)) - lead - thread
                          : ((begin + lead) & -kPacksPerLine) - lead + thread;
#pragma unroll 1
    for (; begin < end && (Backwards ? first >= begin : first < end); first += kBatch * step) {
      before();
      Batch<T> batch;
      batch.first = first, batch.step = step;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = first + i * step;
        batch.has[i] = unsigned(pack - begin) < unsigned(end - begin) && pack != labelPack;
        batch.packs[i] = Pack<T>::template load<Aligned>(logits + this->head + pack * N, batch.has[i] ? N : 0);
      }
      visit(batch);
    }
  }

  // Starts to copy this thread's packs below `end`, in a group for each batch. The last group takes all that are left.
  WS_DEVICE void startCaching(T* cache, const T* logits, int end) const {
    int first = int(threadIdx.x) - lead, groups = 0;
#pragma unroll 1
    for (; first < end; first += kBatch * blockDim.x) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pack = first + i * blockDim.x, at = this->head + pack * N;
        if (unsigned(pack) < unsigned(end)) __pipeline_memcpy_async(cache + at, logits + at, kPackBytes);
      }
      if (groups < kCopyGroups - 1) __pipeline_commit(), ++groups;
    }
#pragma unroll 1
    for (; groups < kCopyGroups; ++groups) __pipeline_commit();
  }
};

// Waits for the oldest of the kCopyGroups, and adds an empty one, since a wait can only name a constant.
WS_DEVICE void awaitNextGroup() {
  __pipeline_wait_prior(kCopyGroups - 1);
  __pipeline_commit();
  asm volatile("" ::: "memory");
}

// Sums over some of the classes other than the label. The maximum starts finite so that masked classes never meet ∞ -
// ∞.
template <class W>
struct Others {
  W max = -fast::kLargest<W>;
  // Of exp(x - max); and with smoothing, of their targets t, and of t (max - x).
  W powers = 0, targets = 0, gaps = 0;

  WS_DEVICE void raiseMax(W higher, bool smoothed) {
    powers *= fast::exp(max - higher);
    if (smoothed && targets > 0) gaps += targets * (higher - max);
    max = higher;
  }

  // `forEachPack` calls its argument with packs of N logits.
  template <class T, int N, class ForEachPack>
  WS_DEVICE void add(bool smoothed, W target, ForEachPack forEachPack) {
    RunningMax<T, N> largest;
    forEachPack([&](const Pack<T, N>& logits) { largest.add(logits); });
    raiseMax(fmax(max, largest.value()), smoothed);
    const Powers<T> powerOf(max);
    W sum = 0;
    forEachPack([&](const Pack<T, N>& logits) {
      powerOf.addTo(sum, logits);
      if (!smoothed) return;
      targets += N * target;
      addGaps(gaps, target, max, logits);
    });
    powers += sum * powerOf.correction();
  }

  // Raising all to the maximum first keeps the exponential out of the steps.
  WS_DEVICE Others overLanes(int lanes, bool smoothed) {
    raiseMax(reduceLanes(max, lanes, Maximum{}), smoothed);
    powers = reduceLanes(powers, lanes);
    if (smoothed) targets = reduceLanes(targets, lanes), gaps = reduceLanes(gaps, lanes);
    return *this;
  }
};

// Over the block, and then the cluster. The block must pass another barrier before it calls this again.
template <class W>
WS_DEVICE Others<W> sumOverRow(Others<W> own, int pieces, bool smoothed) {
  __shared__ W perWarp[kWarp][4];
  own = own.overLanes(kWarp, smoothed);
  const int lane = threadIdx.x % kWarp;
  if (blockDim.x > kWarp) {
    W* slot = perWarp[threadIdx.x / kWarp];
    if (lane == 0) slot[0] = own.max, slot[1] = own.powers, slot[2] = own.targets, slot[3] = own.gaps;
    __syncthreads();
    slot = perWarp[lane];
    own = lane < blockDim.x / kWarp ? Others<W>{slot[0], slot[1], slot[2], slot[3]} : Others<W>{};
    own = own.overLanes(kWarp, smoothed);
  }
  __syncwarp();
  return pieces > 1 ? gatherFromCluster(own, pieces).overLanes(pieces, smoothed) : own;
}

struct Plan {
  RowSplit split;
  int cachePacks;
  bool plain, smoothed;
};

template <class T, Gradient Grad>
__global__ void __launch_bounds__(kMostThreads<T>, 1)
    softmaxFocalLongRows(SoftmaxFocal op, Plan plan, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  constexpr int N = kPackLength<T>, kBatch = kBatchOf<T>;
  constexpr bool kInPhase = Grad != Gradient::OutOfPhase;
  const RowSplit& split = plan.split;
  const int firstClass = split.firstClass(), length = split.ownClasses(op);
  const auto nothing = [] {};
  double sum = 0;
  for (int64_t row = split.cluster(); row < op.rows; row += split.clusters()) {
    const T* const x = op.logitsOf<T>(row * op.classes + firstClass, row);
    Share<T> in(x, length);
    T* const cache = inPhaseWith(x, dynamicShared());
    const int cached = Grad == Gradient::None ? 0 : min(in.packs, plan.cachePacks);
    if (Grad != Gradient::None) {
      in.startCaching(cache, x, cached);
    } else if (threadIdx.x * kBatch < in.packs) {
      prefetchToL2(x + threadIdx.x * kBatch * N);  // the first batch, which would otherwise wait for the label
    }
    const W gradFactor = Grad == Gradient::None ? W(0) : op.gradFactor<W>();
    const int32_t label = op.labelOf(row), labelColumn = label - firstClass;
    in.labelPack = in.packOf(labelColumn);
    T* const grad = op.gradOf<T>(row * op.classes + firstClass, row);
    Share<T> out = kInPhase ? in : Share<T>(grad, length);
    out.labelPack = out.packOf(labelColumn);
    const int single = in.single(), outSingle = out.single();
    const T rawLabelLogit = x[label < 0 ? 0 : labelColumn], rawOutSingle = x[max(outSingle, 0)];
    const auto rawSingle = Pack<T, 1>::load(x + max(single, 0));

    Others<W> others;
    const W even = op.evenShare.as<W>();
    const auto sumPacks = [&](bool smoothed) {
      const auto add = [&](const Batch<T>& batch) {
        others.template add<T, N>(
            smoothed, even, [&](auto visit) { batch.forEach([&](int, const Pack<T>& logits) { visit(logits); }); });
      };
      if (Grad != Gradient::None)
        in.template forEachBatch<true, false>(cache, 0, cached, [] { awaitNextGroup(); }, add);
      in.template forEachBatch<true, false>(x, cached, in.packs, nothing, add);
    };
    // Beside float64's exponentials, a test in the loop costs nothing.
    if constexpr (sizeof(T) == 8)
      sumPacks(plan.smoothed);
    else
      dispatchOnDevice(plan.smoothed, sumPacks);
    if (single >= 0 && single != labelColumn)
      others.template add<T, 1>(plan.smoothed, even, [&](auto visit) { visit(rawSingle); });
    // The gradient's packs may reach into the edges.
    const int cachedLength = cached == in.packs ? length : in.head + cached * N;
    if (!kInPhase && threadIdx.x < in.edges && single < cachedLength) cache[single] = rawSingle[0];

    // Its barriers also keep a gradient written in place from reaching the label's logit before all have read it.
    others = sumOverRow(others, split.pieces, plan.smoothed);
    if (Grad != Gradient::None || threadIdx.x == 0) {
      const W labelLogit = convert<W>(rawLabelLogit);
      others.raiseMax(fmax(others.max, labelLogit), plan.smoothed);
      const LabelledSums<W> sums{labelLogit, others.max, others.powers, others.gaps + even * (others.max - labelLogit)};
      const SolvedRow<W> solved = solveLabelled(op, plan.plain, row, label, sums, gradFactor);
      if (threadIdx.x == 0 && split.isFirst()) {
        sum += double(kSumScale<W>) * solved.loss;
        if (!op.reduced) op.loss.as<W>()[row] = solved.loss;
      }

      const auto writeAll = [&](auto gradientOf) {
        const auto write = [&](const Batch<T>& batch) {
          batch.forEach([&](int pack, const Pack<T>& logits) {
            W values[N];
#pragma unroll
            for (int j = 0; j < N; ++j) values[j] = gradientOf(convert<W>(logits[j]));
            Pack<T>::of(values).store(grad + out.head + pack * N);
          });
        };
        const int outCached = kInPhase ? cached : max(cachedLength - out.head, 0) / N;
        out.template forEachBatch<kInPhase, true>(x, outCached, out.packs, nothing, write);
        out.template forEachBatch<kInPhase, false>(cache, 0, outCached, nothing, write);
        if (outSingle >= 0)
          grad[outSingle] = convert<T>(outSingle == labelColumn ? solved.label : gradientOf(convert<W>(rawOutSingle)));
      };
      if constexpr (Grad != Gradient::None) {
        const Powers<T> powers(others.max);
        const W factor = solved.other * powers.correction();
        if (label >= 0 && !op.givenProbabilities)
          writeAll([&](W logit) { return factor * powers(logit) + solved.offset; });
        else
          writeAll([&](W probability) { return label >= 0 ? solved.other * probability : W(0); });
      }
    }
    if (row + split.clusters() < op.rows) __syncthreads();  // before the next row takes this one's shared memory
  }
  // Only this thread has a sum.
  if (!op.reduced || threadIdx.x > 0) return;
  if (total.blocks == 1)
    op.storeTotal(sum);
  else
    total.partials[blockIdx.x] = sum;
}

template <class T, Gradient Grad>
void launchLongRows(Stream& stream, const SoftmaxFocal& op) {
  // Tuned on an H200. Many blocks that come and go beat one wave that fetches ahead.
  constexpr bool kCaches = Grad != Gradient::None;
  constexpr int kWholeRowBytes = (kCaches ? 104 : 1024) * 1024, kPieceBytes = (kCaches ? 72 : 1024) * 1024;
  constexpr int kBlocksPerMultiprocessor = 96;
  const RowSplit split(stream, op, sizeof(T), op.classes * sizeof(T) <= kWholeRowBytes ? kWholeRowBytes : kPieceBytes);
  const int packs = split.length / kPackLength<T>, packsPerThread = !kCaches ? 32 : split.pieces > 1 ? 16 : 20;
  // With clusters, a multiprocessor keeps room for a second block. Two more packs hold the edges.
  const int cachePacks = std::min(packs, mostDynamicSharedBytes(stream) / std::min(split.pieces, 2) / kPackBytes - 2);
  const int sharedBytes = kCaches ? (cachePacks + 2) * kPackBytes : 0;
  const int mostThreads = sharedBytes > mostDynamicSharedBytes(stream) / 2 ? kMostThreads<T> : kUsualMostThreads;
  const int threads = int(std::clamp<int64_t>(roundUp(packs / packsPerThread, kWarp), kWarp, mostThreads));
  const Plan plan{split, cachePacks, isPlain(op), isSmoothed(op)};
  const auto kernel = softmaxFocalLongRows<T, Grad>;
  allowSharedBytes(stream, kernel, sharedBytes);
  const GridTotal total(stream, split.pieces * cappedBlocks(stream, op.rows, kBlocksPerMultiprocessor / split.pieces));
  launchClusters(stream, kernel, {total.blocks, threads, sharedBytes}, split.pieces, op, plan, total);
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::SoftmaxFocal::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const bool hasGaps = logitGap + gradGap > 0;
  if (!hasEvenTargets(*this)) return launchSoftTargets(stream, *this);
  if (inner > 1 ? launchOnPlanes(stream, *this) : !hasGaps && launchOnShortRows(stream, *this)) return;
  if (inner > 1 || classes < kPackBytes) return launchSoftTargets(stream, *this);
  dispatch(Floats{}, logits.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    // float64 has time to spare for shifting, so it goes without a kernel, which keeps the addon small.
    constexpr Gradient kForInPhase = sizeof(T) == 8 ? Gradient::OutOfPhase : Gradient::InPhase;
    if (!grad)
      launchLongRows<T, Gradient::None>(stream, *this);
    else if (isInPhaseWithLogits(*this, grad, gradGap))
      launchLongRows<T, kForInPhase>(stream, *this);
    else
      launchLongRows<T, Gradient::OutOfPhase>(stream, *this);
  });
}
