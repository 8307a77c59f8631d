// The frame of the kernels that keep whole channels of an NCHW tensor in shared memory.
//
// The tensor is a matrix of [images, channels × pixels]. It is cut into strips of a few channels, whose rows are whole
// packs. A cluster of blocks takes a strip, and each block a share of its rows. A streaming thread keeps to one pack of
// columns, which lies in at most two channels, and stages its packs in slots that only it touches. One more warp, the
// block's last, adds up the threads' sums, swaps them with the cluster's other blocks, and does the per-channel work.
#pragma once

#include <cooperative_groups.h>

#include "cuda/kernel/prefetch.cuh"
#include "cuda/kernel/reduce.cuh"
#include "cuda/kernel/staging.cuh"
#include "math/batch_norm.h"

namespace warpstep::cuda::resident {

constexpr int kMostThreads = 384, kMostChannels = 8, kLargestCluster = 8;

struct Strips {
  int64_t rowLength;
  int rows, inner;
  // Of one strip. Its width is in packs, and its channels are a power of two.
  int channels, width, blocks;
  // A block takes `levels` of its rows at a time.
  int rowsPerBlock, levels;
  // How far ahead a block prefetches.
  int stripsAhead;

  WS_INLINE int packsPerBlock() const { return rowsPerBlock * width; }
  WS_INLINE int streamers() const { return width * levels; }
  int threads() const { return int(roundUp(streamers(), kWarp)) + kWarp; }
};

// A value for the channel in which a thread's pack starts, and one for the next channel.
template <class V>
struct Sides {
  V low, high;
};

inline int sharedBytesFor(const Strips& strips, int arrays) {
  return arrays * strips.packsPerBlock() * kPackBytes + strips.streamers() * int(sizeof(Sides<ChannelSums>));
}

// The strip's own copy of a per-channel table.
template <class V, int Rows>
struct LocalTable {
  V values[Rows][kMostChannels];

  WS_DEVICE ChannelTable table() { return {{values, sizeof(V) == 4 ? DType::Float32 : DType::Float64}, kMostChannels}; }
};

// A thread's place in its strip, of which the block stages `Arrays` tensors.
template <class T, int Arrays>
class Place {
 public:
  static constexpr int N = kPackLength<T>;
  // How many of its packs a thread has in flight.
  static constexpr int kDepth = Arrays == 1 ? 8 : 5;
  // Counted from the strip's first channel. Both are the same if the pack lies in one, and in the last warp.
  Sides<int> channel;
  int steps = 0;

  // Every thread calls it.
  WS_DEVICE Place(const Strips& strips, const T* const (&arrays)[Arrays]) : strips_(strips), arrays_(arrays) {
    strip_ = blockIdx.x >> (__ffs(strips.blocks) - 1);
    rank_ = blockIdx.x & (strips.blocks - 1);
    const int level = threadIdx.x / strips.width, column = (threadIdx.x - level * strips.width) * N;
    if (level < strips.levels && level < height()) steps = (height() - level - 1) / strips.levels + 1;
    start_ = startOf(strip_, level) + column;
    channel.low = streams() ? column / strips.inner : threadIdx.x % kWarp / lanesPerChannel();
    lowColumns_ = streams() ? min(N, (channel.low + 1) * strips.inner - column) : N;
    channel.high = channel.low + (lowColumns_ < N);
#if __CUDA_ARCH__ >= 900
    if (strips.blocks > 1) asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
#endif
  }

  WS_DEVICE int64_t inTensor(int local) const { return int64_t(strip_) * strips_.channels + local; }
  WS_DEVICE static bool streams() { return threadIdx.x < blockDim.x - kWarp; }
  // Whether it does the work of `channel.low` for its block, and whether it also does so for the tensor.
  WS_DEVICE bool ownsChannel() const { return !streams() && (threadIdx.x & (lanesPerChannel() - 1)) == 0; }
  WS_DEVICE bool publishes() const { return ownsChannel() && rank_ == 0; }

  template <class V>
  WS_DEVICE V ofColumn(Sides<V> sides, int j) const {
    return j == 0 || j < lowColumns_ ? sides.low : sides.high;
  }
  WS_DEVICE Sides<float> columns() const { return {float(lowColumns_), float(N - lowColumns_)}; }
  template <class V>
  WS_DEVICE Sides<V> fold(const V (&perColumn)[N]) const {
    Sides<V> sums{};
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (ofColumn<bool>({true, false}, j))
        sums.low += perColumn[j];
      else
        sums.high += perColumn[j];
    }
    return sums;
  }

  WS_DEVICE T* staged(int step, int array = 0) const {
    return reinterpret_cast<T*>(dynamicShared() + array * strips_.packsPerBlock() + step * strips_.streamers() +
                                threadIdx.x);
  }
  WS_DEVICE int64_t indexOf(int step) const { return start_ + step * (strips_.levels * strips_.rowLength); }

  WS_DEVICE void startStaging() const {
#pragma unroll 1
    for (int step = 0; step < kDepth; ++step) fetch(step);
  }
  // Waits for all but the last `Pending` steps that were started.
  template <int Pending>
  WS_DEVICE static void awaitStaged() {
    __pipeline_wait_prior(Pending);
    // No barrier follows, so the compiler must be told that the slots have changed.
    asm volatile("" ::: "memory");
  }
  // After startStaging, stages the rest and calls visit(step) as each arrives.
  template <class Visit>
  WS_DEVICE void stageEach(Visit visit) const {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      fetch(step + kDepth);
      awaitStaged<kDepth>();
      visit(step);
    }
  }

  // Every thread calls it, once. A thread that owns a channel gets its sums, which are the same in every block.
  WS_DEVICE ChannelSums sumOverStrip(Sides<ChannelSums> own) const {
    auto* parts = reinterpret_cast<Sides<ChannelSums>*>(dynamicShared() + Arrays * strips_.packsPerBlock());
    if (threadIdx.x < strips_.streamers()) parts[threadIdx.x] = own;
    __syncthreads();
    if (streams()) prefetchLaterStrip();
    return sumOverCluster(streams() ? ChannelSums{} : sumOverBlock(parts));
  }

 private:
  // The last warp calls it. Every lane gets the sums of its channel.
  WS_DEVICE ChannelSums sumOverBlock(const Sides<ChannelSums>* parts) const {
    const int lanes = lanesPerChannel(), lane = threadIdx.x & (lanes - 1), begin = channel.low * strips_.inner;
    ChannelSums sums;
#pragma unroll 1
    for (int pack = begin / N + lane; pack * N < begin + strips_.inner; pack += lanes) {
#pragma unroll 2
      for (int thread = pack; thread < strips_.streamers(); thread += strips_.width)
        sums = sums + *(pack * N < begin ? &parts[thread].high : &parts[thread].low);
    }
    __syncwarp();
    return reduceLanes(sums, lanes);
  }
  // Each block writes its sums to every block, so none has to stay for the others' reads. Only the last warp's arrival
  // is a release, since that waits for all of the warp's memory accesses.
  WS_DEVICE ChannelSums sumOverCluster(ChannelSums sums) const {
#if __CUDA_ARCH__ >= 900
    __shared__ double2 inbox[kLargestCluster][kMostChannels];
    if (strips_.blocks == 1) return sums;
    // Every block of the cluster has started.
    asm volatile("barrier.cluster.wait;" ::: "memory");
    if (streams()) {
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    } else {
      for (int rank = threadIdx.x & (lanesPerChannel() - 1); rank < strips_.blocks; rank += lanesPerChannel())
        *cooperative_groups::this_cluster().map_shared_rank(&inbox[rank_][channel.low], rank) = {sums.first,
                                                                                                 sums.second};
      asm volatile("barrier.cluster.arrive;" ::: "memory");
    }
    asm volatile("barrier.cluster.wait;" ::: "memory");
    sums = {};
    for (int rank = 0; ownsChannel() && rank < strips_.blocks; ++rank)
      sums = sums + ChannelSums{inbox[rank][channel.low].x, inbox[rank][channel.low].y};
#endif
    return sums;
  }

  WS_DEVICE int lanesPerChannel() const { return kWarp >> (__ffs(strips_.channels) - 1); }
  WS_DEVICE int height() const { return min(strips_.rows - rank_ * strips_.rowsPerBlock, strips_.rowsPerBlock); }
  WS_DEVICE int64_t startOf(int64_t strip, int row) const {
    return (rank_ * strips_.rowsPerBlock + row) * strips_.rowLength + strip * strips_.width * N;
  }
  WS_DEVICE void fetch(int step) const {
#pragma unroll
    for (int array = 0; array < Arrays; ++array) {
      if (step < steps) __pipeline_memcpy_async(staged(step, array), arrays_[array] + indexOf(step), kPackBytes);
    }
    __pipeline_commit();
  }
  // The blocks on the chip tend to wait for their sums together. Meanwhile the bus brings the next ones' rows into L2.
  WS_DEVICE void prefetchLaterStrip() const {
    const int64_t later = int64_t(strip_) + strips_.stripsAhead;
    if (later * strips_.blocks >= gridDim.x) return;
    for (int row = threadIdx.x; row < height(); row += blockDim.x - kWarp) {
#pragma unroll
      for (const T* array : arrays_) prefetchToL2(array + startOf(later, row), strips_.width * kPackBytes);
    }
  }

  const Strips& strips_;
  const T* const (&arrays_)[Arrays];
  int strip_, rank_, lowColumns_;
  int64_t start_;
};

}  // namespace warpstep::cuda::resident
