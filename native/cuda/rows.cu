#include "core/ops/rows.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/reduce.cuh"
#include "math/rows.h"

namespace warpstep::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 32;

// A block sums `columns` neighbouring columns over one split of the rows. With several splits it leaves
// [outer, splits, inner] partial sums, which a second launch adds.
template <class T>
__global__ void __launch_bounds__(kBlock) sumColumns(Sum op, int columns, int64_t splits, double* partials) {
  awaitEarlierKernels();
  __shared__ double sums[kBlock];
  const int64_t tiles = divideUp(op.inner, columns);
  const int depth = kBlock / columns, level = threadIdx.x / columns;
  for (int64_t task = blockIdx.x; task < op.outer * splits * tiles; task += gridDim.x) {
    const int64_t column = task % tiles * columns + threadIdx.x % columns, split = task / tiles % splits,
                  slab = task / tiles / splits;
    const T* values = op.x.as<T>() + slab * op.length * op.inner + column;
    double sum = 0;
    if (column < op.inner) {
#pragma unroll 8
      for (int64_t row = split * depth + level; row < op.length; row += splits * depth)
        sum += convert<double>(values[row * op.inner]);
    }
    for (int half = depth / 2; half > 0; half /= 2) {
      if (level >= half && level < 2 * half) sums[threadIdx.x] = sum;
      __syncthreads();
      if (level < half) sum += sums[threadIdx.x + half * columns];
    }
    if (level == 0 && column < op.inner) {
      if (splits == 1)
        op.store(slab * op.inner + column, sum);
      else
        partials[(slab * splits + split) * op.inner + column] = sum;
    }
    __syncthreads();  // before the next task writes the sums again
  }
}

void launchSum(Stream& stream, const Sum& op, bool maySplit) {
  constexpr int kRowsPerThread = 32;
  const int columns = powerOfTwoAtLeast(op.inner, 1, kWarp);
  const int64_t tasks = op.outer * divideUp(op.inner, columns);
  const int64_t wanted = cappedBlocks(stream, tasks * (op.length / (kBlock / columns * kRowsPerThread)), 8);
  const int64_t splits = maySplit ? divideUp(wanted, tasks) : 1;
  double* partials = splits > 1 ? stream.scratch<double>(op.outer * splits * op.inner) : nullptr;
  dispatch(Floats{}, op.x.dtype, [&](auto tag) {
    launch(stream, sumColumns<WS_TYPE(tag)>, {cappedBlocks(stream, tasks * splits, kBlocksPerMultiprocessor)}, op,
           columns, splits, partials);
  });
  if (partials)
    launchSum(stream, {op.outer, splits, op.inner, {partials, DType::Float64}, op.out, op.accumulate}, false);
}

template <class T>
WS_DEVICE Largest<Wide<T>> largestOf(const T* row, int64_t length) {
  Largest<Wide<T>> largest;
  for (int64_t i = threadIdx.x; i < length; i += blockDim.x)
    largest = largest.with({convert<Wide<T>>(row[i]), int32_t(i)});
  return largest;
}

template <class T>
__global__ void softmaxRows(Softmax op) {
  awaitEarlierKernels();
  using W = Wide<T>;
  for (int64_t row = blockIdx.x; row < op.rows; row += gridDim.x) {
    const T* x = op.x.as<T>() + row * op.length;
    const W largest = reduceBlock(largestOf(x, op.length).value, Maximum{});
    W total = 0;
    for (int64_t i = threadIdx.x; i < op.length; i += blockDim.x) total += exp(convert<W>(x[i]) - largest);
    total = reduceBlock(total);
    T* out = op.out.as<T>() + row * op.length;
    for (int64_t i = threadIdx.x; i < op.length; i += blockDim.x)
      out[i] = convert<T>(exp(convert<W>(x[i]) - largest) / total);
  }
}

template <class T>
__global__ void argmaxRows(Argmax op) {
  awaitEarlierKernels();
  for (int64_t row = blockIdx.x; row < op.rows; row += gridDim.x) {
    const auto largest =
        reduceBlock(largestOf(op.x.as<T>() + row * op.length, op.length), [](auto a, auto b) { return a.with(b); });
    if (threadIdx.x == 0) op.out.as<int32_t>()[row] = largest.index;
  }
}

template <class Op>
Grid blockPerRow(const Stream& stream, const Op& op) {
  return {cappedBlocks(stream, op.rows, kBlocksPerMultiprocessor), powerOfTwoAtLeast(op.length / 8, kWarp, 512)};
}

// A row of no bytes still gets a thread, to check its index.
template <class Unit>
__global__ void selectRows(IndexSelect op, Divider<int64_t> unitsPerRow) {
  awaitEarlierKernels();
  const auto [position, unit] = unitsPerRow(int64_t(blockIdx.x) * kBlock + threadIdx.x);
  if (position >= op.count) return;
  const int64_t row = Integers::load<int64_t>(op.indices.data, op.indices.dtype, position);
  const bool valid = row >= 0 && row < op.rows;
  if (!valid && unit == 0) op.faults.raise(FaultKind::Index, position, row, op.rows);
  if (op.rowBytes == 0) return;
  op.out.as<Unit>()[position * unitsPerRow.divisor + unit] =
      valid ? op.x.as<Unit>()[row * unitsPerRow.divisor + unit] : Unit{};
}

template <int Bytes>
void launchSelect(Stream& stream, const IndexSelect& op) {
  if constexpr (Bytes > 1) {
    if (op.rowBytes % Bytes != 0 || !isAligned(op.x.data, Bytes) || !isAligned(op.out.data, Bytes))
      return launchSelect<Bytes / 2>(stream, op);
  }
  const int64_t units = std::max<int64_t>(op.rowBytes / Bytes, 1);
  launch(stream, selectRows<RawBits<Bytes>>, {divideUp(op.count * units, kBlock)}, op, Divider<int64_t>(units));
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void Sum::runOnCuda(cuda::Stream& stream) const { cuda::launchSum(stream, *this, true); }

void Softmax::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    cuda::launch(stream, cuda::softmaxRows<WS_TYPE(tag)>, cuda::blockPerRow(stream, *this), *this);
  });
}

void Argmax::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    cuda::launch(stream, cuda::argmaxRows<WS_TYPE(tag)>, cuda::blockPerRow(stream, *this), *this);
  });
}

void IndexSelect::runOnCuda(cuda::Stream& stream) const { cuda::launchSelect<cuda::kPackBytes>(stream, *this); }

}  // namespace warpstep
