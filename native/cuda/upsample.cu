// Forward, a thread gathers and writes one 16-byte pack of the output. Backward, a thread sums one pack of the input's
// gradient, in a fixed order. A "plane" is an index of `outer`: an image, or one channel of an image for NCHW.
// Finding the sources costs more than moving them, so a thread serves the same place in several planes: a batch of them
// at once, to keep loads in flight, and in a large tensor several batches.
#include "core/ops/upsample.h"

#include <numeric>

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

// As many batches for each thread as leaves a large card enough threads.
int batchesPerThread(int64_t batches) { return powerOfTwoAtLeast(batches >> 20, 1, 8); }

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

// The fewest planes whose output is a whole number of packs. Every group has the same sources at the same places.
struct PlaneGroups {
  int64_t inputUnits, outputUnits;
  Divider<int64_t> packs;
  int perThread;
};

template <class Unit>
constexpr int kGroupsAtOnce = sizeof(Unit) > 1 ? 4 : 2;

// A Unit is the widest piece that a pixel's bytes divide into. A pack of several may run on into later pixels, rows and
// planes.
template <class Unit>
__global__ void __launch_bounds__(kBlock) gatherNearest(UpsampleNearest op, PixelIndexer indexer, PlaneGroups groups) {
  awaitEarlierKernels();
  constexpr int N = kPackLength<Unit>;
  const auto [run, pack] = groups.packs(int64_t(blockIdx.x) * kBlock + threadIdx.x);
  const int64_t firstGroup = run * groups.perThread, units = indexer.units.divisor;
  int64_t first = firstGroup * groups.outputUnits + pack * N;
  if (first >= indexer.size) return;

  auto at = indexer(pack * N);
  const auto startOfRow = [&] { return (at.outer * op.rows.inputs + op.rows.sourceOf(at.row)) * op.columns.inputs; };
  int64_t sources[N], row = startOfRow();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    sources[i] = (row + op.columns.sourceOf(at.column)) * units + at.unit;
    if (++at.unit < units) continue;
    at.unit = 0;
    if (++at.column < op.columns.outputs) continue;
    at.column = 0;
    if (++at.row == op.rows.outputs) at.row = 0, ++at.outer;
    row = startOfRow();
  }

  const Unit* from = op.input.as<Unit>() + firstGroup * groups.inputUnits;
  Unit* const to = op.output.as<Unit>();
  constexpr int kAtOnce = kGroupsAtOnce<Unit>;
  int left = groups.perThread;
#pragma unroll 1
  for (; left > 0 && isAligned(to) && first + (kAtOnce - 1) * groups.outputUnits + N <= indexer.size; left -= kAtOnce) {
    Unit values[kAtOnce][N];
#pragma unroll
    for (int group = 0; group < kAtOnce; ++group, from += groups.inputUnits) {
#pragma unroll
      for (int i = 0; i < N; ++i) values[group][i] = from[sources[i]];
    }
#pragma unroll
    for (int group = 0; group < kAtOnce; ++group, first += groups.outputUnits) {
      if constexpr (N == 1)
        to[first] = values[group][0];
      else
        Pack<Unit>::of(values[group]).store(to + first);
    }
  }
  // The last planes, which are not a whole batch.
#pragma unroll 1
  for (; left > 0 && first < indexer.size; --left, from += groups.inputUnits, first += groups.outputUnits) {
    Unit values[N];
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = first + i < indexer.size ? from[sources[i]] : Unit{};
    if constexpr (N == 1)
      to[first] = values[0];
    else
      Pack<Unit>::of(values).template store<false>(to + first, int(std::min<int64_t>(N, indexer.size - first)));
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
  constexpr int64_t N = kPackLength<Unit>;
  const int64_t units = pixelBytes / Bytes, planeUnits = units * op.rows.outputs * op.columns.outputs;
  const int64_t planes = N / std::gcd(planeUnits, N), packs = planes * planeUnits / N;
  // Batches scatter the stores, which pays only where a pack has many sources to find.
  const int batches = N < 8 ? 1 : batchesPerThread(divideUp(op.outer, planes * kGroupsAtOnce<Unit>) * packs);
  const int perThread = batches * kGroupsAtOnce<Unit>;
  const PlaneGroups groups{planes * units * op.rows.inputs * op.columns.inputs, packs * N, Divider<int64_t>(packs),
                           perThread};
  const int64_t threads = divideUp(op.outer, planes * perThread) * packs;
  launch(stream, gatherNearest<Unit>, {divideUp(threads, kBlock)}, op,
         PixelIndexer(op.outer, op.rows.outputs, op.columns.outputs, units), groups);
}

// A unit is N channels of a pixel, and the indexer's `outer` counts runs of `batches` times Planes.
template <class T, int N, int Planes>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(Planes == 1 ? 5 : 4, kBlock))
    sumReaders(UpsampleNearestBackward op, PixelIndexer indexer, int batches) {
  awaitEarlierKernels();
  const int64_t index = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (index >= indexer.size) return;
  const auto at = indexer(index);
  const int32_t top = op.rows.firstReaderOf(at.row), height = op.rows.firstReaderOf(at.row + 1) - top;
  const int32_t left = op.columns.firstReaderOf(at.column), width = op.columns.firstReaderOf(at.column + 1) - left;
  const int64_t firstPlane = at.outer * batches * Planes, outputRow = op.columns.outputs * op.inner;
  const int64_t outputPlane = op.rows.outputs * outputRow, inputPlane = op.inner * op.rows.inputs * op.columns.inputs;
  const T* corner = op.output.as<T>() + firstPlane * outputPlane + top * outputRow + left * op.inner + at.unit * N;
  T* result = op.input.as<T>() + firstPlane * inputPlane +
              (int64_t(at.row) * op.columns.inputs + at.column) * op.inner + at.unit * N;

  // A load that is left out gives zeros.
  const auto load = [](const T* from, bool wanted) { return Pack<T, N>::load(from, wanted ? N : 0); };
  // Finishes the next few planes. A square of 2 × 2 readers from each is in flight together.
  const auto sumPlanes = [&](auto count) {
    constexpr int kPlanes = decltype(count)::value;
    Wide<T> sums[kPlanes][N] = {};
    const T* squareRow = corner;
#pragma unroll 1
    for (int32_t rows = height; rows > 0; rows -= 2, squareRow += 2 * outputRow) {
      const T* square = squareRow;
#pragma unroll 1
      for (int32_t columns = width; columns > 0; columns -= 2, square += 2 * op.inner) {
        Pack<T, N> packs[kPlanes][4];
        const T* from = square;
#pragma unroll
        for (int plane = 0; plane < kPlanes; ++plane, from += outputPlane) {
#pragma unroll
          for (int i = 0; i < 4; ++i)
            packs[plane][i] = load(from + i / 2 * outputRow + i % 2 * op.inner, i / 2 < rows && i % 2 < columns);
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) {
#pragma unroll
          for (int j = 0; j < kPlanes * N; ++j) sums[j / N][j % N] += convert<Wide<T>>(packs[j / N][i][j % N]);
        }
      }
    }
    if (op.accumulate) {
#pragma unroll
      for (int plane = 0; plane < kPlanes; ++plane) {
        const auto earlier = load(result + plane * inputPlane, true);
#pragma unroll
        for (int j = 0; j < N; ++j) sums[plane][j] += convert<Wide<T>>(earlier[j]);
      }
    }
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane, result += inputPlane) Pack<T, N>::of(sums[plane]).store(result);
    corner += kPlanes * outputPlane;
  };

  int planes = Planes == 1 ? 1 : int(std::min<int64_t>(batches * Planes, op.outer - firstPlane));
#pragma unroll 1
  for (; Planes > 1 && planes >= Planes; planes -= Planes) sumPlanes(std::integral_constant<int, Planes>{});
#pragma unroll 1
  for (; planes > 0; --planes) sumPlanes(std::integral_constant<int, 1>{});
}

template <class T, int N, int Planes>
void launchSums(Stream& stream, const UpsampleNearestBackward& op) {
  const int64_t units = op.inner / N;
  const int batches =
      Planes == 1 ? 1 : batchesPerThread(op.outer / Planes * op.rows.inputs * op.columns.inputs * units);
  const PixelIndexer indexer(divideUp(op.outer, batches * Planes), op.rows.inputs, op.columns.inputs, units);
  launch(stream, sumReaders<T, N, Planes>, {divideUp(indexer.size, kBlock)}, op, indexer, batches);
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void UpsampleNearest::runOnCuda(cuda::Stream& stream) const { cuda::launchGather<cuda::kPackBytes>(stream, *this); }

void UpsampleNearestBackward::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Floats{}, input.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    if (inner % kPackLength<T> == 0 && isAligned(input.data) && isAligned(output.data))
      launchSums<T, kPackLength<T>, 1>(stream, *this);
    else
      launchSums<T, 1, 4>(stream, *this);
  });
}

}  // namespace warpstep
