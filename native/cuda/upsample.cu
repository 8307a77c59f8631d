// Forward, a thread gathers and writes one 16-byte pack of the output. Backward, a thread sums one pack of the input's
// gradient, in a fixed order. A "plane" is an index of `outer`: an image, or one channel of an image for NCHW.
// Where pixels are narrower than a pack, finding the sources costs more than moving them, so a thread then serves the
// same place in several planes.
#include "core/ops/upsample.h"

#include <numeric>

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kPlanesPerThread = 8;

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
};

template <class Unit>
constexpr int kGroupsPerThread = kPackLength<Unit> == 1 ? 1 : kPlanesPerThread;

// A Unit is the widest piece that a pixel's bytes divide into. A pack of several may run on into later pixels, rows and
// planes.
template <class Unit>
__global__ void __launch_bounds__(kBlock) gatherNearest(UpsampleNearest op, PixelIndexer indexer, PlaneGroups groups) {
  awaitEarlierKernels();
  constexpr int N = kPackLength<Unit>;
  const auto [run, pack] = groups.packs(int64_t(blockIdx.x) * kBlock + threadIdx.x);
  const int64_t firstGroup = run * kGroupsPerThread<Unit>, units = indexer.units.divisor;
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
  if constexpr (N == 1) {
    op.output.as<Unit>()[first] = from[sources[0]];
  } else {
#pragma unroll 1
    for (int group = 0; group < kGroupsPerThread<Unit> && first < indexer.size; ++group) {
      const int count = int(std::min<int64_t>(N, indexer.size - first));
      Unit values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = i < count ? from[sources[i]] : Unit{};
      Pack<Unit>::of(values).template store<false>(op.output.as<Unit>() + first, count);
      from += groups.inputUnits;
      first += groups.outputUnits;
    }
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
  const PlaneGroups groups{planes * units * op.rows.inputs * op.columns.inputs, packs * N, Divider<int64_t>(packs)};
  const int64_t threads = divideUp(op.outer, planes * kGroupsPerThread<Unit>) * packs;
  launch(stream, gatherNearest<Unit>, {divideUp(threads, kBlock)}, op,
         PixelIndexer(op.outer, op.rows.outputs, op.columns.outputs, units), groups);
}

// A unit is N channels of a pixel, and the indexer's `outer` counts runs of Planes.
template <class T, int N, int Planes>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(Planes == 1 ? 5 : 4, kBlock))
    sumReaders(UpsampleNearestBackward op, PixelIndexer indexer) {
  awaitEarlierKernels();
  const int64_t index = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (index >= indexer.size) return;
  const auto at = indexer(index);
  const int32_t top = op.rows.firstReaderOf(at.row), height = op.rows.firstReaderOf(at.row + 1) - top;
  const int32_t left = op.columns.firstReaderOf(at.column), width = op.columns.firstReaderOf(at.column + 1) - left;
  const int64_t firstPlane = at.outer * Planes, outputRow = op.columns.outputs * op.inner;
  const int64_t outputPlane = op.rows.outputs * outputRow, inputPlane = op.inner * op.rows.inputs * op.columns.inputs;
  const int planes = int(std::min<int64_t>(Planes, op.outer - firstPlane));
  const T* corner = op.output.as<T>() + firstPlane * outputPlane + top * outputRow + left * op.inner + at.unit * N;
  T* result = op.input.as<T>() + firstPlane * inputPlane +
              (int64_t(at.row) * op.columns.inputs + at.column) * op.inner + at.unit * N;

  // A load that is left out gives zeros.
  const auto load = [](const T* from, bool wanted) { return Pack<T, N>::load(from, wanted ? N : 0); };
  Wide<T> sums[Planes][N] = {};
  // Several loads are in flight together: one from each plane, or else a square of readers.
  constexpr int kSide = Planes == 1 ? 2 : 1;
#pragma unroll 1
  for (int32_t y = 0; y < height; y += kSide) {
#pragma unroll 1
    for (int32_t x = 0; x < width; x += kSide) {
      Pack<T, N> packs[kSide * kSide][Planes];
#pragma unroll
      for (int i = 0; i < kSide * kSide; ++i) {
        const int32_t row = y + i / kSide, column = x + i % kSide;
        const T* reader = corner + row * outputRow + column * op.inner;
#pragma unroll
        for (int plane = 0; plane < Planes; ++plane, reader += outputPlane)
          packs[i][plane] = load(reader, row < height && column < width && plane < planes);
      }
#pragma unroll
      for (int i = 0; i < kSide * kSide; ++i) {
#pragma unroll
        for (int j = 0; j < Planes * N; ++j) sums[j / N][j % N] += convert<Wide<T>>(packs[i][j / N][j % N]);
      }
    }
  }
  if (op.accumulate) {
#pragma unroll
    for (int plane = 0; plane < Planes; ++plane) {
      const auto earlier = load(result + plane * inputPlane, plane < planes);
#pragma unroll
      for (int j = 0; j < N; ++j) sums[plane][j] += convert<Wide<T>>(earlier[j]);
    }
  }
#pragma unroll
  for (int plane = 0; plane < Planes; ++plane)
    Pack<T, N>::of(sums[plane]).store(result + plane * inputPlane, plane < planes ? N : 0);
}

template <class T, int N, int Planes>
void launchSums(Stream& stream, const UpsampleNearestBackward& op) {
  const PixelIndexer indexer(divideUp(op.outer, Planes), op.rows.inputs, op.columns.inputs, op.inner / N);
  launch(stream, sumReaders<T, N, Planes>, {divideUp(indexer.size, kBlock)}, op, indexer);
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
      launchSums<T, 1, kPlanesPerThread>(stream, *this);
  });
}

}  // namespace warpstep
