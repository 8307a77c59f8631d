// A block takes consecutive packs, dealt to its threads in turn. A pack is whole groups of random values, counted from
// the tensor's first element. Every block reads the generator's state, so a second kernel moves it on.
#include "core/ops/random.h"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

// Enough to share out the cost of Philox's round keys.
constexpr int kPacksPerThread = 4;
// A fill is bound by instructions, so one that has blocks to spare shares out its set-up further.
constexpr int kMostPacksPerThread = 16;

template <class T>
constexpr int kRandomPack = std::max(kPackLength<T>, kRandomGroup);

// The thread's `turn`-th pack.
template <int N>
struct PackSpan {
  int64_t first;
  int count;  // 0 past the end

  WS_DEVICE PackSpan(int turn, int64_t size)
      : first(((int64_t(blockIdx.x) * kPacksPerThread + turn) * kBlock + threadIdx.x) * N),
        count(first + N <= size ? N
              : first < size    ? int(size - first)
                                : 0) {}
};

template <class T, Distribution Kind>
__global__ void __launch_bounds__(kBlock) fillRandom(RandomFill op, int elementsPerBlock) {
  awaitEarlierKernels();
  constexpr int N = kRandomPack<T>;
  const DrawKey key = op.source.key();
  const int64_t blockFirst = int64_t(blockIdx.x) * elementsPerBlock, first = blockFirst + threadIdx.x * N;
  T* to = op.out.as<T>() + first;
  int64_t group = first / kRandomGroup;
  const int leastForWholePack = isAligned(op.out.data) ? N : INT32_MAX;
  // `left` counts from the thread's pack to the end of the block's share.
#pragma unroll 1
  for (int left = int(min(op.count - blockFirst, int64_t(elementsPerBlock))) - int(threadIdx.x) * N; left > 0;
       left -= kBlock * N, to += kBlock * N, group += kBlock * N / kRandomGroup) {
    Wide<T> values[N];
#pragma unroll
    for (int i = 0; i < N / kRandomGroup; ++i) op.draw<Kind, T>(key, group + i, values + i * kRandomGroup);
    const auto pack = Pack<T, N>::of(values);
    if (left >= leastForWholePack)
      pack.store(to);
    else
      pack.template store<false>(to, min(left, N));
  }
}

// Aligned says that both arrays are whole, aligned packs.
template <class T, bool Aligned>
__global__ void __launch_bounds__(kBlock) dropElements(Dropout op) {
  awaitEarlierKernels();
  constexpr int N = kRandomPack<T>;
  Pack<T, N> packs[kPacksPerThread];
#pragma unroll
  for (int turn = 0; turn < kPacksPerThread; ++turn) {
    const PackSpan<N> span(turn, op.count);
    packs[turn] = Pack<T, N>::template load<Aligned>(op.x.as<T>() + span.first, span.count);
  }
  const DrawKey key = op.source.key();
  if (op.usedKey && blockIdx.x == 0 && threadIdx.x == 0) *op.usedKey = key;
#pragma unroll
  for (int turn = 0; turn < kPacksPerThread; ++turn) {
    const PackSpan<N> span(turn, op.count);
    Wide<T> values[N];
    packs[turn].widen(values);
#pragma unroll
    for (int i = 0; i < N; i += kRandomGroup) op.apply(key, uint64_t(span.first + i) / kRandomGroup, values + i);
    Pack<T, N>::of(values).template store<Aligned>(op.out.as<T>() + span.first, span.count);
  }
}

__global__ void advanceGenerator(RandomSource source) {
  awaitEarlierKernels();
  source.advance();
}

// Even an empty draw has a block, which notes the key for dropout, and moves the generator on.
template <class Kernel, class Op, class... More>
void launchDraw(Stream& stream, Kernel kernel, int elementsPerBlock, const Op& op, More... more) {
  launch(stream, kernel, {std::max<int64_t>(1, divideUp(op.count, elementsPerBlock))}, op, more...);
  if (op.source.advances) launch(stream, advanceGenerator, {1, 1}, op.source);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::RandomFill::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  withTypes([&](auto tag, auto kind) {
    using T = WS_TYPE(tag);
    constexpr int kElementsPerTurn = kBlock * kRandomPack<T>;
    const int64_t plentyOfBlocks = 48 * stream.properties().multiprocessors;
    const int64_t turns =
        std::clamp<int64_t>(count / kElementsPerTurn / plentyOfBlocks, kPacksPerThread, kMostPacksPerThread);
    const int elementsPerBlock = int(turns) * kElementsPerTurn;
    launchDraw(stream, fillRandom<T, decltype(kind)::value>, elementsPerBlock, *this, elementsPerBlock);
  });
}

void warpstep::Dropout::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    const bool aligned = count % kRandomPack<T> == 0 && isAligned(x.data) && isAligned(out.data);
    launchDraw(stream, aligned ? dropElements<T, true> : dropElements<T, false>,
               kPacksPerThread * kBlock * kRandomPack<T>, *this);
  });
}
