#include "core/ops/lists.h"
#include "cuda/copy/pairs.cuh"
#include "cuda/kernel/float_pack.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 128;
using Bytes = Pack<uint8_t>;

// Zeros if `from` is null.
WS_DEVICE void copyBytes(uint8_t* to, const uint8_t* from, int size) {
  constexpr int kUnroll = 2;
  const Window<kPackBytes, int> window(to, size);
  for (int base = threadIdx.x; base < window.packs(); base += kUnroll * kThreads) {
    Bytes packs[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const auto span = window.span(base + i * kThreads);
      packs[i] = Bytes::load<false>(from + span.first, from ? span.count : 0);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const auto span = window.span(base + i * kThreads);
      packs[i].store<false>(to + span.first, span.count);
    }
  }
}

// Casts the elements from `begin` to `end`, a multiple of N apart.
template <int N>
WS_DEVICE void castFloats(Dense to, Dense from, int begin, int end) {
  constexpr int kUnroll = N == 1 ? 8 : 4;
  for (int base = begin + threadIdx.x * N; base < end; base += kUnroll * kThreads * N) {
    FloatPack<N> packs[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (base + i * kThreads * N < end) packs[i] = FloatPack<N>::load(from.data, from.dtype, base + i * kThreads * N);
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      if (base + i * kThreads * N >= end) break;
      float values[N];
      packs[i].widen(from.dtype, values);
      FloatPack<N>::store(to.data, to.dtype, base + i * kThreads * N, values);
    }
  }
}

__global__ void __launch_bounds__(kThreads) copyChunks(CopyList op) {
  awaitEarlierKernels();
  constexpr int N = 4;
  const auto chunk = op.table.chunk(blockIdx.x);
  if (op.skipped()) return;
  const auto [to, from] = op.ends(chunk);
  if (to.dtype == from.dtype) return copyBytes(to.as<uint8_t>(), from.as<uint8_t>(), chunk.length * sizeOf(to.dtype));
  if (FloatPack<N>::holds(to.dtype) && FloatPack<N>::holds(from.dtype)) {
    const bool aligned = isAligned(to.data, N * sizeOf(to.dtype)) && isAligned(from.data, N * sizeOf(from.dtype));
    const int packed = aligned ? chunk.length / N * N : 0;
    castFloats<N>(to, from, 0, packed);
    return castFloats<1>(to, from, packed, chunk.length);
  }
  for (int i = threadIdx.x; i < chunk.length; i += kThreads) copyElement(to, i, from, i, {});
}

__global__ void __launch_bounds__(kThreads) zeroChunks(ZeroList op) {
  awaitEarlierKernels();
  const auto chunk = op.table.chunk(blockIdx.x);
  const Dense start = chunk.entry.tensor.from(chunk.begin);
  copyBytes(start.as<uint8_t>(), nullptr, chunk.length * sizeOf(start.dtype));
}

// A value is not finite if all its exponent bits are set, which one addition finds for every element of a word.
WS_DEVICE bool packsAreFinite(Dense start, int length, int lane) {
  constexpr int kUnroll = 4;
  const DType dtype = start.dtype;
  const uint32_t exponents = dtype == DType::Float32    ? 0x7f800000
                             : dtype == DType::Float16  ? 0x7c007c00
                             : dtype == DType::BFloat16 ? 0x7f807f80
                                                        : 0x7c7c7c7c;
  const uint32_t lowestBits = exponents & ~(exponents << 1), signs = exponents + lowestBits;
  uint32_t carries = 0;
  for (int base = lane; base < length * sizeOf(dtype) / kPackBytes; base += kUnroll * kWarp) {
    Bytes packs[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      packs[i] = Bytes::load<false>(start.as<uint8_t>() + (base + i * kWarp) * kPackBytes);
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
  const auto chunk = op.table.chunk(index);
  const bool packed = op.stride == 1 && chunk.length == kChunkSize && chunk.entry.tensor.dtype != DType::Float64;
  if (!(packed ? packsAreFinite(chunk.entry.tensor.from(chunk.begin), kChunkSize, lane)
               : op.allFinite(chunk, lane, kWarp))) {
    *op.flag.as<int32_t>() = 1;
  }
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void CopyList::runOnCuda(cuda::Stream& stream) const {
  cuda::launch(stream, cuda::copyChunks, {table.chunkCount, cuda::kThreads}, *this);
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
