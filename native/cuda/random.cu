// A block takes kPacksPerThread × kBlock consecutive packs, dealt to its threads in turn. A pack is whole groups of
// random values, counted from the tensor's first element. Every block reads the generator's state, so a second kernel
// moves it on.
#include "core/ops/random.h"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

// Enough to share out the cost of Philox's round keys.
constexpr int kPacksPerThread = 4;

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
__global__ void __launch_bounds__(kBlock) fillRandom(RandomFill op) {
  awaitEarlierKernels();
  constexpr int N = kRandomPack<T>;
  const DrawKey key = op.source.key();
#pragma unroll 1
  for (int turn = 0; turn < kPacksPerThread; ++turn) {
    const PackSpan<N> span(turn, op.count);
    if (span.count == 0) return;
    Wide<T> values[N];
#pragma unroll
    for (int i = 0; i < N; i += kRandomGroup)
      op.draw<Kind, T>(key, uint64_t(span.first + i) / kRandomGroup, values + i);
    Pack<T, N>::of(values).template store<false>(op.out.as<T>() + span.first, span.count);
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

template <class T, class Op>
void launchDraw(Stream& stream, void (*kernel)(Op), const Op& op) {
  launch(stream, kernel, {std::max<int64_t>(1, divideUp(op.count, kRandomPack<T> * kPacksPerThread * kBlock))}, op);
  if (op.source.advances) launch(stream, advanceGenerator, {1, 1}, op.source);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::RandomFill::runOnCuda(cuda::Stream& stream) const {
  withTypes([&](auto tag, auto kind) {
    using T = WS_TYPE(tag);
    cuda::launchDraw<T>(stream, cuda::fillRandom<T, decltype(kind)::value>, *this);
  });
}

void warpstep::Dropout::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    const bool aligned = count % kRandomPack<T> == 0 && isAligned(x.data) && isAligned(out.data);
    launchDraw<T>(stream, aligned ? dropElements<T, true> : dropElements<T, false>, *this);
  });
}
