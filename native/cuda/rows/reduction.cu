// Every reduction: along consecutive elements through each_row.cuh, and along any other dim by `reduceColumns`. When
// there are too few results to fill the card, the reduced dim is cut into pieces, and a second kernel combines the
// pieces' states in order.
#include "cuda/rows/reduction.h"

#include "cuda/rows/each_row.cuh"

namespace warpstep::cuda {
namespace {

// Takes the states of [repeats, results, pieces].
template <class Fold>
struct Sink {
  using State = typename Fold::State;
  Reduce op;
  Fold reducer;
  int64_t pieces;
  State* partials;

  Sink(Stream& stream, const Reduce& op, Fold reducer, int64_t pieces)
      : op(op),
        reducer(reducer),
        pieces(pieces),
        partials(pieces * op.repeats > 1 ? stream.scratch<State>(op.outer * op.inner * pieces) : nullptr) {}

  WS_DEVICE void put(int64_t index, State state) const {
    if (partials)
      partials[index] = state;
    else
      op.store(index, state);
  }
};

// A group for each result.
template <class Fold>
__global__ void __launch_bounds__(kBlock)
    combinePieces(Sink<Fold> sink, RowGroup group, int64_t results, Divider<int64_t> pieces) {
  awaitEarlierKernels();
  const int64_t result = group.indexInGrid(), count = result < results ? sink.op.repeats * sink.pieces : 0;
  typename Fold::State state{};
#pragma unroll 4
  for (int64_t i = group.member(); i < count; i += group.size) {
    const auto [repeat, piece] = pieces(i);
    state = sink.reducer(state, sink.partials[(repeat * results + result) * sink.pieces + piece]);
  }
  state = group.reduce(state, sink.reducer);
  if (count > 0 && group.member() == 0) sink.op.store(result, state);
}

template <class Fold>
void finish(Stream& stream, const Sink<Fold>& sink) {
  if (!sink.partials) return;
  const RowGroup group(powerOfTwoAtLeast(sink.op.repeats * sink.pieces / 4, 1, kBlock));
  const int64_t results = sink.op.results();
  launch(stream, combinePieces<Fold>, group.gridFor(results), sink, group, results, Divider<int64_t>(sink.pieces));
}

template <class T, class Fold>
struct ReduceBody {
  using Element = T;
  static constexpr int kInputs = Fold::kInputs, kLargestGroup = kBlock;
  static constexpr bool kWrites = false;
  Sink<Fold> sink;

  WS_DEVICE Wide<T> padding() const { return sink.reducer.neutral(); }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask task, T*) const {
    typename Fold::State state{};
    row.forEach([&](const auto& chunk) {
      constexpr int N = kLengthOf<decltype(chunk)>;
      Wide<T> values[N];
#pragma unroll
      for (int i = 0; i < N; ++i) values[i] = chunk.values[0][i] * (kInputs > 1 ? chunk.values[kInputs - 1][i] : 1);
      sink.reducer.fold(state, values, uint32_t(task.firstColumn) + chunk.column, row.spacing());
    });
    state = row.group().reduce(state, sink.reducer);
    if (task.exists && row.group().member() == 0) sink.put(task.index, state);
  }
};

// Enough blocks that the last few to finish leave little of the card idle.
int64_t plentyOfBlocks(const Stream& stream) { return 32 * int64_t(stream.properties().multiprocessors); }

// Says whether the inputs suited it.
template <class T, class Fold>
bool tryRows(Stream& stream, const Reduce& op, Fold reducer) {
  constexpr int64_t kShortestPiece = 32 * 1024 / sizeof(T), kLongestPiece = 1 << 30;
  const int64_t share = divideUp(op.length, divideUp(plentyOfBlocks(stream), op.outer));
  const int64_t pieceLength = std::min(roundUp(share, kShortestPiece), kLongestPiece);
  const bool cuts = op.length > std::max(pieceLength, 4 * kShortestPiece);
  Rows<T, Fold::kInputs> rows{{}, {}, nullptr, op.outer, op.length, 1, cuts ? pieceLength : 0};
  for (int i = 0; i < Fold::kInputs; ++i) {
    rows.inputs[i] = op.inputs[i].as<T>();
    rows.outerStrides[i] = op.inputs[i].outerStride;
  }
  if (!rows.areInPhase()) return false;
  const Sink<Fold> sink(stream, op, reducer, rows.tasksPerSlab());
  forEachRow(stream, ReduceBody<T, Fold>{sink}, rows);
  finish(stream, sink);
  return true;
}

// The columns of all slabs are numbered together, in packs of V. Where packs do not divide dense rows, 2^joinBits of
// those are joined into one row that packs do divide, and each of them counts as a piece of its own.
struct ColumnTiles {
  int width, depth, joinBits;
  // Of joined rows. After the last, `rest` elements are left.
  int64_t rows, pieceLength, rest;
  int64_t packs;
  Divider<int64_t> packsPerSlab, tiles, inner;
};

// Rows that a thread has in flight.
template <class T, int V, class Fold>
constexpr int kColumnBatch = std::min<int>(16, 64 / (V * sizeof(T))) / Fold::kInputs;

// A state that was folded as if its rows came `rows` sooner.
template <class State>
WS_DEVICE State movedDown(State state, uint32_t) {
  return state;
}
template <class W>
WS_DEVICE Largest<W> movedDown(Largest<W> best, uint32_t rows) {
  return {best.value, best.index == best.kUnset ? best.index : best.index + rows};
}

// A block takes `width` neighbouring packs over one piece of the rows, `depth` rows at a time, so each thread goes down
// one pack of columns. The threads that share a column then meet in shared memory.
template <class T, int V, class Fold>
__global__ void __launch_bounds__(kBlock, 4) reduceColumns(Sink<Fold> sink, ColumnTiles plan) {
  awaitEarlierKernels();
  using State = typename Fold::State;
  using W = Wide<T>;
  constexpr int kBatch = kColumnBatch<T, V, Fold>, kInputs = Fold::kInputs;
  const int joinBits = V == kPackLength<T> ? plan.joinBits : 0;
  const auto [piece, tile] = plan.tiles(blockIdx.x);
  const int level = threadIdx.x / plan.width;
  const int64_t firstPack = tile * plan.width, pack = firstPack + threadIdx.x % plan.width;

  State states[V] = {};
  if (level < plan.depth && pack < plan.packs) {
    const auto [slab, column] = plan.packsPerSlab(pack);
    const int64_t end = min(plan.rows, (piece + 1) * plan.pieceLength);
    int64_t row = piece * plan.pieceLength + level;
    const T* from[kInputs];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) {
      const Slabs& slabs = sink.op.inputs[input];
      from[input] = slabs.as<T>() + slab * slabs.outerStride + column * V + (row << joinBits) * slabs.rowStride;
    }
    W neutrals[V];
#pragma unroll
    for (W& value : neutrals) value = sink.reducer.neutral();
    const auto padding = Pack<T, V>::of(neutrals);
    const auto valueOf = [](const Pack<T, V>(&packs)[kInputs], int j) {
      return convert<W>(packs[0][j]) * (kInputs > 1 ? convert<W>(packs[kInputs - 1][j]) : 1);
    };
#pragma unroll 1
    for (; row < end; row += kBatch * plan.depth) {
      const int left = int(min(end - row, int64_t(kBatch * kBlock)));
      Pack<T, V> loaded[kBatch][kInputs];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
#pragma unroll
        for (int input = 0; input < kInputs; ++input) {
          loaded[i][input] = padding;
          if (i * plan.depth < left) loaded[i][input] = Pack<T, V>::load(from[input]);
          from[input] += (plan.depth << joinBits) * sink.op.inputs[input].rowStride;
        }
      }
#pragma unroll
      for (int j = 0; j < V; ++j) {
        W values[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) values[i] = valueOf(loaded[i], j);
        sink.reducer.fold(states[j], values, uint32_t(row) << joinBits, plan.depth << joinBits);
      }
    }
    if (joinBits > 0 && level == 0 && end == plan.rows && column * V < plan.rest) {
      Pack<T, V> loaded[kInputs];
#pragma unroll
      for (int input = 0; input < kInputs; ++input)
        loaded[input] = Pack<T, V>::load(from[input] + (plan.rows - row) * (plan.inner.divisor << joinBits));
#pragma unroll
      for (int j = 0; j < V; ++j) {
        if (column * V + j < plan.rest)
          sink.reducer.fold(states[j], {valueOf(loaded, j)}, uint32_t(plan.rows) << joinBits, 0);
      }
    }
  }

  // [V][threads], padded so that neither the writes nor the reads meet in a bank.
  constexpr int kPitch = kBlock + 16 / V;
  State* shared = reinterpret_cast<State*>(dynamicShared());
#pragma unroll
  for (int j = 0; j < V; ++j) shared[j * kPitch + threadIdx.x] = states[j];
  __syncthreads();
  const int columns = int(min(int64_t(plan.width), plan.packs - firstPack)) * V;
  for (int column = threadIdx.x; column < columns; column += kBlock) {
    const State* own = shared + column % V * kPitch + column / V;
    State state = own[0];
#pragma unroll 4
    for (int i = 1; i < plan.depth; ++i) state = sink.reducer(state, own[i * plan.width]);
    int64_t place = firstPack * V + column;
    if (joinBits > 0) {
      const auto [line, own] = plan.inner(place);
      const uint32_t joined = line & ((1 << joinBits) - 1);
      place = ((line - joined) * plan.inner.divisor) + (own << joinBits) + joined;
      state = movedDown(state, joined);
    }
    sink.put(place * (sink.pieces >> joinBits) + piece, state);
  }
}

// How many bits of rows to join so that the inputs are whole, aligned packs of V, or -1 if they cannot be.
template <class T, int V, class Fold>
int joinBitsFor(const Reduce& op, bool mayCut) {
  // Joined rows always take a second launch, and leave more states for it.
  constexpr int64_t kLeastElements = 1 << 17, kLeastRows = 128;
  int bits = 0;
  while ((op.inner << bits) % V != 0) ++bits;
  const bool mayJoin = mayCut && V == kPackLength<T> && op.length >> bits >= kLeastRows &&
                       op.outer * op.length * op.inner >= kLeastElements;
  const bool allFit = std::all_of(op.inputs, op.inputs + Fold::kInputs, [&](const Slabs& slabs) {
    return isAligned(slabs.data, V * sizeof(T)) && (op.outer == 1 || slabs.outerStride % V == 0) &&
           (bits == 0 ? slabs.rowStride % V == 0 : mayJoin && slabs.rowStride == op.inner);
  });
  return allFit ? bits : -1;
}

template <class T, int V, class Fold>
void launchColumns(Stream& stream, const Reduce& op, Fold reducer, bool mayCut) {
  const int joinBits = joinBitsFor<T, V, Fold>(op, mayCut);
  if constexpr (V > 1) {
    constexpr int kShorter = V == 8 && Fold::kInputs == 1 ? 4 : 1;
    if (joinBits < 0) return launchColumns<T, kShorter>(stream, op, reducer, mayCut);
  }
  constexpr int kBatch = kColumnBatch<T, V, Fold>;
  const int64_t rows = op.length >> joinBits, packsPerSlab = (op.inner << joinBits) / V,
                packs = op.outer * packsPerSlab;
  // Tiles of equal width, up to a warp's, or narrower to make more blocks where rows may not be cut. Short columns
  // have no use for depth, and widen them.
  const int64_t widest = mayCut ? std::max<int64_t>(kWarp, 256 / (V * sizeof(T))) : 4;
  const int64_t evenWidth = divideUp(packsPerSlab, divideUp(packsPerSlab, widest));
  const int64_t usefulDepth = std::clamp<int64_t>(rows / (4 * kBatch), 1, kBlock);
  const int width = int(std::min(packs, std::max(evenWidth, kBlock / usefulDepth))), depth = kBlock / width;
  const int64_t tiles = divideUp(packs, width), batches = rows / (depth * kBatch);

  // Short pieces until the card is full once, and beyond that only pieces long enough to hide their ends.
  const int64_t toFill = std::min(4 * stream.properties().multiprocessors / tiles, batches / 2);
  const int64_t toBalance = std::min(plentyOfBlocks(stream) / tiles, batches / 32);
  const int64_t wanted = mayCut && batches > 8 ? std::max<int64_t>({1, toFill, toBalance}) : 1;
  const int64_t pieceLength = roundUp(divideUp(std::max<int64_t>(rows, 1), wanted), depth * kBatch);
  const int64_t pieces = std::max<int64_t>(1, divideUp(rows, pieceLength));
  const Sink<Fold> sink(stream, op, reducer, pieces << joinBits);
  const int sharedBytes = (V * kBlock + 16) * sizeof(typename Fold::State);
  launch(stream, reduceColumns<T, V, Fold>, {tiles * pieces, kBlock, sharedBytes}, sink,
         ColumnTiles{width, depth, joinBits, rows, pieceLength, (op.length - (rows << joinBits)) * op.inner, packs,
                     Divider<int64_t>(packsPerSlab), Divider<int64_t>(tiles), Divider<int64_t>(op.inner)});
  finish(stream, sink);
}

void launchReduce(Stream& stream, const Reduce& op, bool mayCut) {
  op.dispatchReducer([&](auto tag, auto reducer) {
    using T = WS_TYPE(tag);
    if (!mayCut || !op.reducesRuns() || !tryRows<T>(stream, op, reducer))
      launchColumns<T, kPackLength<T>>(stream, op, reducer, mayCut);
  });
}

}  // namespace

void sumRowsWithoutScratch(Stream& stream, Dense x, int64_t rows, int64_t columns, Dense out) {
  Reduce op;
  op.length = rows, op.inner = columns;
  op.inputs[0] = {x, 0, columns};
  op.out = out;
  launchReduce(stream, op, false);
}

}  // namespace warpstep::cuda

void warpstep::Reduce::runOnCuda(cuda::Stream& stream) const { cuda::launchReduce(stream, *this, true); }
