// The reverse of a reduction: every element of a dense [outer, length, inner] gets a value from its result in
// [outer, inner]. Both kernels write aligned packs whatever the shape, so a pack may belong to several results.
//
// A Source has:
//   Element, Value        the type written, and the type that an element is worked out in
//   kReadsX               whether an element also depends on the input x at its place
//   load(first, step)     what it reads for result first + step
//   resolve(loaded)       what the elements of that result need. It is apart so that all loads are in flight together.
//   valueOf(resolved, x)  one element
#include "cuda/rows/spread.h"

#include <numeric>

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"
#include "math/fast.h"

namespace warpstep::cuda {
namespace {

template <class T>
struct Repeating {
  using Element = T;
  using Value = T;
  using Loaded = T;
  using Resolved = T;
  static constexpr bool kReadsX = false;
  const T* values;

  WS_DEVICE T load(int64_t first, int step) const { return (values + first)[step]; }
  WS_DEVICE T resolve(T value) const { return value; }
  WS_DEVICE T valueOf(T value, T) const { return value; }
};

template <class T>
struct SharingAmongTies {
  using Element = T;
  using W = Wide<T>;
  using Value = W;
  static constexpr bool kReadsX = true;
  const T *x, *picked, *grad;
  Dense ties;
  // Between the rows of x.
  int64_t gap;

  struct Loaded {
    T picked, grad;
    uint8_t fewTies;
    W manyTies;
  };
  struct Resolved {
    W picked, share;
  };

  WS_DEVICE Loaded load(int64_t first, int step) const {
    Loaded loaded{(picked + first)[step], (grad + first)[step], 0, 1};
    if (ties.dtype == DType::UInt8)
      loaded.fewTies = (ties.as<uint8_t>() + first)[step];
    else if (ties)
      loaded.manyTies = (ties.as<W>() + first)[step];
    return loaded;
  }

  WS_DEVICE Resolved resolve(const Loaded& loaded) const {
    const W count = ties.dtype == DType::UInt8 ? W(loaded.fewTies) : loaded.manyTies, whole = convert<W>(loaded.grad);
    // The GPU's quick reciprocal is far more accurate than a 16-bit T can show.
    if constexpr (kIsNarrowFloat<T>) return {convert<W>(loaded.picked), whole * fast::reciprocal(count)};
    return {convert<W>(loaded.picked), count == 1 ? whole : whole / count};
  }

  WS_DEVICE bool hasNoShare(int64_t result) const { return convert<W>(grad[result]) == 0; }

  WS_DEVICE W valueOf(Resolved result, T element) const {
    return isTie(convert<W>(element), result.picked) ? result.share : 0;
  }
};

template <class Source>
using PackOf = Pack<typename Source::Element>;

template <class Source, class ResolvedAt>
WS_DEVICE PackOf<Source> packOf(const Source& source, const PackOf<Source>& x, ResolvedAt resolvedAt) {
  constexpr int V = kPackLength<typename Source::Element>;
  typename Source::Value values[V];
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] = source.valueOf(resolvedAt(i), x[i]);
  return PackOf<Source>::of(values);
}

// The dense output as rows, each with one result. The results repeat after `period` rows.
struct SpreadRows {
  // The elements before the first aligned pack, and from `end` to `size` after the last, are strays.
  int64_t begin, end, size;
  Divider<int64_t> length;
  // A block works in 32 bits, as if rows were no longer than this.
  Divider<int32_t> shortened, period;
  bool repeats;
  // 256 / length rounded up, which divides numbers under two packs exactly.
  int inverse;
};

constexpr int kLongestInBlock = 1 << 20;

template <class Source, bool Short>
constexpr int kPacksPerThread = !Source::kReadsX                                 ? 4
                                : Short && sizeof(typename Source::Element) == 2 ? 1
                                                                                 : 2;

// A thread takes packs that lie a block apart. A pack lies in one row or two, unless rows are `Short`er than a pack,
// and then each element looks up its own result. Short rows have no gaps, and their results do not repeat.
template <class Source, bool Short, class T = typename Source::Element>
__global__ void __launch_bounds__(kBlock) spreadAlongRows(Source source, T* out, SpreadRows rows) {
  awaitEarlierKernels();
  constexpr int V = kPackLength<T>, kPacks = kPacksPerThread<Source, Short>;
  if (blockIdx.x == 0 && threadIdx.x < 2 * V) {
    const int64_t at = threadIdx.x < V ? threadIdx.x : rows.end + threadIdx.x - V;
    if (at < (threadIdx.x < V ? rows.begin : rows.size)) {
      const int64_t row = rows.length(at).quotient;
      T x{};
      if constexpr (Source::kReadsX) x = source.x[at + row * source.gap];
      const auto loaded = source.load(rows.repeats ? rows.period(int(row)).remainder : row, 0);
      out[at] = convert<T>(source.valueOf(source.resolve(loaded), x));
    }
  }

  const int64_t start = rows.begin + int64_t(blockIdx.x) * (kPacks * kBlock * V);
  const int count = int(min(rows.end - start, int64_t(kPacks * kBlock * V))), length = rows.shortened.divisor;
  if (count <= 0) return;
  const auto origin = rows.length(start);
  const int firstColumn = int(max(int64_t(0), origin.remainder - (rows.length.divisor - length)));
  const bool repeats = !Source::kReadsX && !Short && rows.repeats;
  const auto resultOf = [&](int row) {
    return source.load(repeats ? 0 : origin.quotient,
                       repeats ? rows.period(int(origin.quotient) + row).remainder : row);
  };

  if constexpr (Source::kReadsX && !Short) {
    // Without ties to count, the gradient has been shared out among rows already, and few have any.
    const int lastRow = rows.shortened(firstColumn + count - 1).quotient;
    if (!source.ties && lastRow <= 1 && source.hasNoShare(origin.quotient) &&
        source.hasNoShare(origin.quotient + lastRow)) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const int at = (i * kBlock + threadIdx.x) * V;
        Pack<T>{}.store(out + start + at, at < count);
      }
      return;
    }
  }

  struct {
    // How many of its elements are in its first row, if fewer than all.
    int inRow;
    typename Source::Loaded results[Short ? V : 2];
    const T* from;
    Pack<T> x;
  } packs[kPacks];
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    auto& pack = packs[i];
    // Packs past the end stand for the last, so that loads need no test.
    const int at = min(int(i * kBlock + threadIdx.x) * V, count - V);
    const auto [row, column] = rows.shortened(firstColumn + at);
    pack.inRow = length - column;
#pragma unroll
    for (int j = 0; j < (Short ? V : 2); ++j)
      pack.results[j] = resultOf(row + (Short ? (column + j) * rows.inverse >> 8 : j && pack.inRow < V));
    pack.x = {};
    if constexpr (Source::kReadsX) {
      pack.from = source.x + start + at + (Short ? 0 : (origin.quotient + row) * source.gap);
      pack.x = Pack<T>::template load<false>(pack.from, Short || source.ties ? V : 0);
    }
  }
#pragma unroll
  for (int i = 0; i < kPacks; ++i) {
    auto& pack = packs[i];
    const int at = (i * kBlock + threadIdx.x) * V;
    if (at >= count) return;
    Pack<T> values{};
    if constexpr (Short) {
      values = packOf(source, pack.x, [&](int j) { return source.resolve(pack.results[j]); });
    } else {
      const auto first = source.resolve(pack.results[0]), second = source.resolve(pack.results[1]);
      bool isZero = false;
      if constexpr (Source::kReadsX) {
        isZero = first.share == 0 && second.share == 0;
        if (source.ties ? source.gap > 0 && pack.inRow < V : !isZero) {
          T elements[V];
#pragma unroll
          for (int j = 0; j < V; ++j) elements[j] = (j < pack.inRow ? pack.from : pack.from + source.gap)[j];
          pack.x = Pack<T>::of(elements);
        }
      }
      if (!isZero) values = packOf(source, pack.x, [&](int j) { return j < pack.inRow ? first : second; });
    }
    values.store(out + start + at);
  }
}

// A slab is cut into periods, each a whole number of both rows and packs, and `repeats` periods make a band.
struct Bands {
  int64_t slabs, slabSize, period;
  int repeats;
  Divider<int64_t> packsPerPeriod, perSlab, inner;
};

constexpr int kBandBatch = 2;

// A thread takes the same pack of each period in one band. Those packs have the same results, which it looks up once.
template <class Source, class T = typename Source::Element>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(4, kBlock))
    spreadDownColumns(Source source, T* out, Bands bands) {
  awaitEarlierKernels();
  constexpr int V = kPackLength<T>;
  const auto [rest, pack] = bands.packsPerPeriod(int64_t(blockIdx.x) * kBlock + threadIdx.x);
  const auto [slab, band] = bands.perSlab(rest);
  if (slab >= bands.slabs) return;
  const int64_t start = slab * bands.slabSize;
  // Packs are aligned in memory, so the first may start before the slab.
  const int64_t inPeriod = pack * V - Window<V>(out + start, bands.slabSize).lead;
  const int64_t first = band * bands.repeats * bands.period + inPeriod;

  typename Source::Loaded loaded[V];
  int64_t column = bands.inner(inPeriod + bands.period).remainder;
#pragma unroll
  for (auto& one : loaded) {
    one = source.load(slab * bands.inner.divisor + column, 0);
    column = column + 1 == bands.inner.divisor ? 0 : column + 1;
  }
  typename Source::Resolved results[V];
#pragma unroll
  for (int i = 0; i < V; ++i) results[i] = source.resolve(loaded[i]);

  const auto isWhole = [&](int64_t at) { return at >= 0 && at + V <= bands.slabSize; };
  const int64_t end = min(bands.slabSize, first + bands.repeats * bands.period);
  int64_t lastEdge = -1;
#pragma unroll 1
  for (int64_t batch = first; batch < end; batch += kBandBatch * bands.period) {
    Pack<T> x[kBandBatch] = {};
    if constexpr (Source::kReadsX) {
#pragma unroll
      for (int i = 0; i < kBandBatch; ++i) {
        const int64_t at = batch + i * bands.period;
        x[i] = Pack<T>::template load<false>(source.x + start + at, isWhole(at) ? V : 0);
      }
    }
#pragma unroll
    for (int i = 0; i < kBandBatch; ++i) {
      const int64_t at = batch + i * bands.period;
      if (isWhole(at))
        packOf(source, x[i], [&](int j) { return results[j]; }).store(out + start + at);
      else if (at < end)
        lastEdge = at;
    }
  }

  // The packs that the slab starts or ends in go element by element.
#pragma unroll 1
  for (int edge = first < 0 ? 0 : 1; edge < (lastEdge >= 0 ? 2 : 1); ++edge) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const int64_t at = (edge == 0 ? first : lastEdge) + i;
      if (at < 0 || at >= bands.slabSize) continue;
      T x{};
      if constexpr (Source::kReadsX) x = source.x[start + at];
      out[start + at] = convert<T>(source.valueOf(results[i], x));
    }
  }
}

// The results repeat after `results` rows. If that is fewer than there are, there are at most 2^30.
template <class Source, class T>
void launchRows(Stream& stream, const Source& source, T* out, int64_t rows, int64_t length, int64_t results) {
  constexpr int V = kPackLength<T>;
  const int64_t size = rows * length, begin = std::min<int64_t>(size, (V - Window<V>(out, size).lead) % V);
  const int64_t packs = (size - begin) / V;
  const bool repeats = results < rows;
  const SpreadRows plan{begin,
                        begin + packs * V,
                        size,
                        Divider<int64_t>(length),
                        Divider<int32_t>(std::min<int64_t>(length, kLongestInBlock)),
                        Divider<int32_t>(repeats ? results : 1),
                        repeats,
                        int(divideUp(256, length))};
  dispatchFlag(length < V, [&](auto isShort) {
    const int64_t blocks = divideUp(packs, kBlock * kPacksPerThread<Source, isShort()>);
    launch(stream, spreadAlongRows<Source, isShort()>, {std::max<int64_t>(blocks, 1)}, source, out, plan);
  });
}

template <class Source, class T>
void launchColumns(Stream& stream, const Source& source, T* out, int64_t slabs, int64_t length, int64_t inner) {
  constexpr int V = kPackLength<T>, kMostRepeats = 12;
  const int64_t slabSize = length * inner;
  // Where the slab allows it, a period is whole cache lines, and keeps a block busy.
  int64_t period = std::lcm<int64_t>(inner, V);
  while (16 * period <= slabSize && (period < kBlock * V || period % (kPacksPerLine * V) != 0)) period *= 2;
  const bool startOnPacks = isAligned(out) && (slabs == 1 || slabSize % V == 0);
  const int64_t periods = divideUp(slabSize + (startOnPacks ? 0 : V - 1), period);
  const int64_t perSlab = divideUp(periods, kMostRepeats);
  const Bands bands{slabs,
                    slabSize,
                    period,
                    int(roundUp(divideUp(periods, perSlab), kBandBatch)),
                    Divider<int64_t>(period / V),
                    Divider<int64_t>(perSlab),
                    Divider<int64_t>(inner)};
  launch(stream, spreadDownColumns<Source>, {divideUp(slabs * perSlab * (period / V), kBlock)}, source, out, bands);
}

}  // namespace

bool copyBySpreading(Stream& stream, const Copy& copy, const Layout<2>& layout) {
  // Below this, the launch is all that a copy costs.
  constexpr int64_t kLeastElements = 1 << 12;
  const int64_t *shape = layout.shape, *from = layout.strides[1];
  const int bytes = sizeOf(copy.source.dtype), packLength = kPackBytes / bytes, rank = layout.rank;
  if (layout.size < kLeastElements || rank > 3 || bytes == 1 || !copy.movesBitsOnly()) return false;
  for (int64_t dim = 0, dense = 1; dim < rank; dense *= shape[dim++]) {
    if (layout.strides[0][dim] != dense) return false;
  }
  const bool alongRows = from[0] == 0 && (rank < 2 || from[1] == 1) &&
                         (rank < 3 || (from[2] == 0 && shape[0] >= packLength && shape[1] * shape[2] <= 1 << 30));
  // Looking results up costs too much for a few rows, if they are whole packs that a plain copy moves well.
  const bool downColumns = from[0] == 1 && rank > 1 && from[1] == 0 && (rank < 3 || from[2] == shape[0]) &&
                           (shape[1] >= 8 || shape[0] % packLength != 0);
  if (!alongRows && !downColumns) return false;
  dispatchWidth(bytes, [&](auto tag) {
    using T = WS_TYPE(tag);
    if constexpr (sizeof(T) > 1) {
      const Repeating<T> source{copy.source.as<T>()};
      T* const out = copy.destination.as<T>();
      if (alongRows)
        launchRows(stream, source, out, layout.size / shape[0], shape[0], rank > 1 ? shape[1] : 1);
      else
        launchColumns(stream, source, out, rank > 2 ? shape[2] : 1, shape[1], shape[0]);
    }
  });
  return true;
}

}  // namespace warpstep::cuda

void warpstep::ExtremeBackward::runOnCuda(cuda::Stream& stream) const {
  if (countsTies) return cuda::countTiesAndShare(stream, *this);
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    const cuda::SharingAmongTies<T> source{x.as<T>(), picked.as<T>(), grad.as<T>(), ties, gap};
    if (inner == 1)
      cuda::launchRows(stream, source, out.as<T>(), outer, length, outer);
    else
      cuda::launchColumns(stream, source, out.as<T>(), outer, length, inner);
  });
}
