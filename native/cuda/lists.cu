// Each tensor is cut into chunks of 2048 elements, and a block or a warp takes one, its threads moving 16-byte packs in
// turn. Finding a chunk takes two dependent loads, so where chunks have few bytes a warp takes each: that keeps four
// times as many in flight.
#include "core/ops/lists.h"
#include "cuda/copy/pairs.cuh"
#include "cuda/kernel/float_pack.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 128;
using Bytes = Pack<uint8_t>;

// Writes zeros if `from` is null. `Threads` neighbouring threads share the work, here and below.
template <int Threads>
WS_DEVICE void copyBytes(uint8_t* to, const uint8_t* from, int size) {
  constexpr int kUnroll = Threads == kWarp ? 4 : 2;
  const Window<kPackBytes, int> window(to, size);
  for (int base = threadIdx.x % Threads; base < window.packs(); base += kUnroll * Threads) {
    Bytes packs[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const auto span = window.span(base + i * Threads);
      packs[i] = Bytes::load<false>(from + span.first, from ? span.count : 0);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const auto span = window.span(base + i * Threads);
      packs[i].template store<false>(to + span.first, span.count);
    }
  }
}

// Casts the elements from `begin` to `end`, a multiple of N apart.
template <int Threads, int N>
WS_DEVICE void castFloats(Dense to, Dense from, int begin, int end) {
  constexpr int kUnroll = N == 1 ? 8 : 4;
  for (int base = begin + threadIdx.x % Threads * N; base < end; base += kUnroll * Threads * N) {
    FloatPack<N> packs[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (base + i * Threads * N < end) packs[i] = FloatPack<N>::load(from.data, from.dtype, base + i * Threads * N);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (base + i * Threads * N >= end) break;
      float values[N];
      packs[i].widen(from.dtype, values);
      FloatPack<N>::store(to.data, to.dtype, base + i * Threads * N, values);
    }
  }
}

template <int Threads>
WS_DEVICE void copyChunk(Dense to, Dense from, int length) {
  constexpr int N = 4;
  if (to.dtype == from.dtype)
    return copyBytes<Threads>(to.as<uint8_t>(), from.as<uint8_t>(), length * sizeOf(to.dtype));
  if (FloatPack<N>::holds(to.dtype) && FloatPack<N>::holds(from.dtype)) {
    const bool aligned = isAligned(to.data, N * sizeOf(to.dtype)) && isAligned(from.data, N * sizeOf(from.dtype));
    const int packed = aligned ? length / N * N : 0;
    castFloats<Threads, N>(to, from, 0, packed);
    return castFloats<Threads, 1>(to, from, packed, length);
  }
  for (int i = threadIdx.x % Threads; i < length; i += Threads) copyElement(to, i, from, i, {});
}

__global__ void __launch_bounds__(kThreads, blocksAtOnce(12, kThreads)) copyChunks(CopyList op) {
  awaitEarlierKernels();
  const auto chunk = op.table.chunk(blockIdx.x);
  if (op.skips(chunk.entry)) return;
  const auto [to, from] = op.ends(chunk);
  copyChunk<kThreads>(to, from, chunk.length);
}

// One warp casts a whole, aligned chunk with all its loads in flight at once. Returns false for any other chunk.
template <class To, class From>
WS_DEVICE bool castWholeChunk(Dense to, Dense from, int length) {
  constexpr int N = 8, kPacks = kChunkSize / (kWarp * N);
  if (length != kChunkSize || !isAligned(to.data, N * sizeof(To)) || !isAligned(from.data, N * sizeof(From)))
    return false;
  const int first = threadIdx.x % kWarp * N;
  Pack<From, N> packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i)
    packs[i] = Pack<From, N>::load(inGlobalMemory<From>(from.data) + first + i * kWarp * N);
#pragma unroll
  for (int i = 0; i < kPacks; ++i)
    packs[i].template as<To>().store(inGlobalMemory<To>(to.data) + first + i * kWarp * N);
  return true;
}

// Calls `fn` with a value of the dtype if that is a float of 1 or 2 bytes, and returns false otherwise.
template <class Fn>
WS_DEVICE bool forNarrowFloat(DType dtype, Fn fn) {
  if (dtype == DType::Float16) return fn(Half{});
  if (dtype == DType::BFloat16) return fn(BFloat16{});
  return dtype == DType::Float8E5M2 && fn(E5M2{});
}

__global__ void __launch_bounds__(kThreads, 8) copyNarrowChunks(CopyList op) {
  awaitEarlierKernels();
  const int32_t index = blockIdx.x * (kThreads / kWarp) + threadIdx.x / kWarp;
  if (index >= op.table.chunkCount) return;
  const auto chunk = op.table.chunk(index);
  if (op.skips(chunk.entry)) return;
  const auto ends = op.ends(chunk);
  const bool done = forNarrowFloat(ends.to.dtype, [&](auto to) {
    return forNarrowFloat(ends.from.dtype, [&](auto from) {
      return castWholeChunk<decltype(to), decltype(from)>(ends.to, ends.from, chunk.length);
    });
  });
  if (!done) copyChunk<kWarp>(ends.to, ends.from, chunk.length);
}

__global__ void __launch_bounds__(kThreads) zeroChunks(ZeroList op) {
  awaitEarlierKernels();
  const auto chunk = op.table.chunk(blockIdx.x);
  const Dense start = chunk.entry.tensor.from(chunk.begin);
  copyBytes<kThreads>(start.as<uint8_t>(), nullptr, chunk.length * sizeOf(start.dtype));
}

// A value is not finite if all its exponent bits are set, which one addition finds for every element of a word.
template <bool Aligned>
WS_DEVICE bool packsAreFinite(Dense start, int count, int lane) {
  constexpr int kUnroll = Aligned ? 8 : 4;
  const DType dtype = start.dtype;
  const uint32_t exponents = dtype == DType::Float32    ? 0x7f800000
                             : dtype == DType::Float16  ? 0x7c007c00
                             : dtype == DType::BFloat16 ? 0x7f807f80
                                                        : 0x7c7c7c7c;
  const uint32_t lowestBits = exponents & ~(exponents << 1), signs = exponents + lowestBits;
  uint32_t carries = 0;
  for (int base = lane; base < count; base += kUnroll * kWarp) {
    Bytes packs[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int pack = base + i * kWarp;
      packs[i] =
          Bytes::load<Aligned>(inGlobalMemory<uint8_t>(start.data) + pack * kPackBytes, pack < count ? kPackBytes : 0);
    }
#pragma unroll
    for (const Bytes& pack : packs) {
#pragma unroll
      for (const uint32_t word : pack.words) carries |= (word & exponents) + lowestBits;
    }
  }
  return !(carries & signs);
}

// A warp for each chunk.
__global__ void __launch_bounds__(kBlock) checkChunks(CheckFinite op) {
  awaitEarlierKernels();
  const int32_t index = blockIdx.x * (kBlock / kWarp) + threadIdx.x / kWarp;
  if (index >= op.table.chunkCount) return;
  const int lane = threadIdx.x % kWarp;
  auto chunk = op.table.chunk(index);
  bool finite = true;
  if (op.stride == 1 && chunk.entry.tensor.dtype != DType::Float64) {
    const Dense start = chunk.entry.tensor.from(chunk.begin);
    const int packs = chunk.length * sizeOf(start.dtype) / kPackBytes;
    finite =
        isAligned(start.data) ? packsAreFinite<true>(start, packs, lane) : packsAreFinite<false>(start, packs, lane);
    const int checked = packs * kPackBytes / sizeOf(start.dtype);
    chunk.begin += checked;
    chunk.length -= checked;
  }
  if (chunk.length > 0) finite &= op.allFinite(chunk, lane, kWarp);
  // Writes to one address queue up, while reads of it come from L1.
  int32_t* flag = op.flag.as<int32_t>();
  if (!finite && *flag != 1) *flag = 1;
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void CopyList::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (narrow)
    launch(stream, copyNarrowChunks, {divideUp(table.chunkCount, kThreads / kWarp), kThreads}, *this);
  else
    launch(stream, copyChunks, {table.chunkCount, kThreads}, *this);
}

void ZeroList::runOnCuda(cuda::Stream& stream) const {
  cuda::launch(stream, cuda::zeroChunks, {table.chunkCount, cuda::kThreads}, *this);
}

void CheckFinite::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (clear) check(cudaMemsetAsync(flag.data, 0, sizeof(int32_t), stream.handle()));
  launch(stream, checkChunks, {divideUp(table.chunkCount, kBlock / kWarp)}, *this);
}

}  // namespace warpstep
