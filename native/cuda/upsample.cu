// Forward, a thread gathers and writes one 16-byte pack of the output. Backward, a thread sums one pack of the input's
// gradient, in a fixed order. A "line" is one row of one image, or of one plane for NCHW.
#include "core/ops/upsample.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

// Finds a unit's place in an array of [outer, rows, columns, units].
struct PixelIndexer {
  Divider<int64_t> units, columns, rows;
  int64_t size;

  PixelIndexer(int64_t outer, int64_t rows, int64_t columns, int64_t units)
      : units(units), columns(columns), rows(rows), size(outer * rows * columns * units) {}

  struct Place {
    int64_t outer;
    int32_t row, column;
    int64_t unit;
  };
  WS_DEVICE Place operator()(int64_t index) const {
    const auto pixel = units(index);
    const auto line = columns(pixel.quotient);
    const auto plane = rows(line.quotient);
    return {plane.quotient, int32_t(plane.remainder), int32_t(line.remainder), pixel.remainder};
  }
};

// A Unit is the widest piece that a pixel's bytes divide into. A pack of several may run on into later pixels and
// lines.
template <class Unit>
__global__ void __launch_bounds__(kBlock) gatherNearest(UpsampleNearest op, PixelIndexer indexer) {
  awaitEarlierKernels();
  constexpr int N = kPackLength<Unit>;
  const int64_t first = (int64_t(blockIdx.x) * kBlock + threadIdx.x) * N, units = indexer.units.divisor;
  if (first >= indexer.size) return;
  auto at = indexer(first);
  const auto sourceLine = [&] {
    return op.input.as<Unit>() + (at.outer * op.rows.inputs + op.rows.sourceOf(at.row)) * op.columns.inputs * units;
  };
  const Unit* line = sourceLine();
  if constexpr (N == 1) {
    op.output.as<Unit>()[first] = line[op.columns.sourceOf(at.column) * units + at.unit];
  } else {
    const int count = int(std::min<int64_t>(N, indexer.size - first));
    Unit values[N] = {};
    if (units == 1 && at.column + N <= op.columns.outputs) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = line[op.columns.sourceOf(at.column + i)];
    } else {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) values[i] = line[op.columns.sourceOf(at.column) * units + at.unit];
        if (++at.unit < units) continue;
        at.unit = 0;
        if (++at.column < op.columns.outputs) continue;
        at.column = 0;
        if (++at.row == op.rows.outputs) at.row = 0, ++at.outer;
        line = sourceLine();
      }
    }
    Pack<Unit>::of(values).template store<false>(op.output.as<Unit>() + first, count);
  }
}

template <int Bytes>
void launchGather(Stream& stream, const UpsampleNearest& op) {
  const int64_t pixelBytes = op.inner * sizeOf(op.input.dtype);
  if constexpr (Bytes > 1) {
    if (pixelBytes % Bytes != 0 || !isAligned(op.input.data, Bytes) || !isAligned(op.output.data, Bytes))
      return launchGather<Bytes / 2>(stream, op);
  }
  using Unit = std::conditional_t<Bytes == 8, uint64_t, RawBits<Bytes>>;
  const PixelIndexer indexer(op.outer, op.rows.outputs, op.columns.outputs, pixelBytes / Bytes);
  launch(stream, gatherNearest<Unit>, {divideUp(indexer.size, kBlock * kPackLength<Unit>)}, op, indexer);
}

// A unit is N channels of a pixel. With Paired, pixels have one channel and columns double: a unit is then N / 2
// neighbouring pixels, each the sum of a pair from a pack of N.
template <class T, int N, bool Paired>
__global__ void __launch_bounds__(kBlock) sumReaders(UpsampleNearestBackward op, PixelIndexer indexer) {
  awaitEarlierKernels();
  constexpr int kSums = Paired ? N / 2 : N;
  const int64_t index = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (index >= indexer.size) return;
  const auto at = indexer(index);
  const int32_t top = op.rows.firstReaderOf(at.row), height = op.rows.firstReaderOf(at.row + 1) - top;
  const int32_t left = Paired ? at.column * N : op.columns.firstReaderOf(at.column);
  const int32_t width = Paired ? 1 : op.columns.firstReaderOf(at.column + 1) - left;
  const int64_t lineSize = op.columns.outputs * op.inner;
  const T* corner = op.output.as<T>() + (at.outer * op.rows.outputs + top) * lineSize + left * op.inner + at.unit * N;

  Wide<T> sums[kSums] = {};
  // 2 × 2 readers at a time, so that their loads are in flight together. A load that is left out gives zeros.
  for (int32_t row = 0; row < height; row += 2) {
    for (int32_t column = 0; column < width; column += 2) {
      Pack<T, N> packs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int32_t y = row + i / 2, x = column + i % 2;
        packs[i] = Pack<T, N>::load(corner + y * lineSize + x * op.inner, y < height && x < width ? N : 0);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
#pragma unroll
        for (int j = 0; j < N; ++j) sums[Paired ? j / 2 : j] += convert<Wide<T>>(packs[i][j]);
      }
    }
  }
  Pack<T, kSums>::of(sums).store(op.input.as<T>() + index * kSums);
}

template <class T>
void launchSums(Stream& stream, const UpsampleNearestBackward& op) {
  constexpr int N = kPackLength<T>;
  const auto run = [&](auto kernel, int64_t columns, int64_t units) {
    const PixelIndexer indexer(op.outer, op.rows.inputs, columns, units);
    launch(stream, kernel, {divideUp(indexer.size, kBlock)}, op, indexer);
  };
  const bool aligned = isAligned(op.input.data) && isAligned(op.output.data);
  if (aligned && op.inner % N == 0)
    run(sumReaders<T, N, false>, op.columns.inputs, op.inner / N);
  else if (aligned && op.inner == 1 && op.columns.doubles() && op.columns.outputs % N == 0)
    run(sumReaders<T, N, true>, op.columns.outputs / N, 1);
  else
    run(sumReaders<T, 1, false>, op.columns.inputs, op.inner);
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void UpsampleNearest::runOnCuda(cuda::Stream& stream) const { cuda::launchGather<cuda::kPackBytes>(stream, *this); }

void UpsampleNearestBackward::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, input.dtype, [&](auto tag) { cuda::launchSums<WS_TYPE(tag)>(stream, *this); });
}

}  // namespace warpstep
