// Every reduction: along consecutive elements through each_row.cuh, and along any other dim by `reduceColumns`. When
// there are too few results to fill the card, the reduced dim is cut into pieces, and a second kernel combines the
// pieces' states in order.
#include "cuda/rows/reduction.h"

#include "cuda/rows/each_row.cuh"

namespace warpstep::cuda {
namespace {

// Takes the states of [results, pieces].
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
        partials(pieces > 1 ? stream.scratch<State>(op.outer * op.inner * pieces) : nullptr) {}

  WS_DEVICE void put(int64_t index, State state) const {
    if (partials)
      partials[index] = state;
    else
      op.store(index, state);
  }
};

// A group for each result.
template <class Fold>
__global__ void __launch_bounds__(kBlock) combinePieces(Sink<Fold> sink, RowGroup group) {
  awaitEarlierKernels();
  const int64_t result = group.indexInGrid();
  const bool exists = result < sink.op.outer * sink.op.inner;
  typename Fold::State state{};
#pragma unroll 4
  for (int64_t piece = group.member(); piece < (exists ? sink.pieces : 0); piece += group.size)
    state = sink.reducer(state, sink.partials[result * sink.pieces + piece]);
  state = group.reduce(state, sink.reducer);
  if (exists && group.member() == 0) sink.op.store(result, state);
}

template <class Fold>
void finish(Stream& stream, const Sink<Fold>& sink) {
  if (!sink.partials) return;
  const RowGroup group{powerOfTwoAtLeast(sink.pieces / 4, 1, kBlock)};
  launch(stream, combinePieces<Fold>, group.gridFor(sink.op.outer * sink.op.inner), sink, group);
}

template <class T, class Fold>
struct ReduceBody {
  using Element = T;
  static constexpr int kInputs = 1, kLargestGroup = kBlock;
  static constexpr bool kWrites = false, kTakesInnerDim = false;
  Sink<Fold> sink;

  WS_DEVICE Wide<T> padding() const { return sink.reducer.neutral(); }

  template <class AnyRow>
  WS_DEVICE void operator()(const AnyRow& row, RowTask task, T*) const {
    typename Fold::State state{};
    row.forEach([&](const auto& chunk) {
      sink.reducer.fold(state, chunk.values[0], uint32_t(task.firstColumn) + row.columnOf(chunk), row.spacing());
    });
    state = row.group().reduce(state, sink.reducer);
    if (task.leads) sink.put(task.index, state);
  }
};

// Enough blocks that the last few to finish leave little of the card idle.
int64_t plentyOfBlocks(const Stream& stream) { return 32 * int64_t(stream.properties().multiprocessors); }

template <class T, class Fold>
void launchRows(Stream& stream, const Reduce& op, Fold reducer) {
  constexpr int64_t kShortestPiece = 32 * 1024 / sizeof(T), kLongestPiece = 1 << 30;
  const int64_t share = divideUp(op.length, divideUp(plentyOfBlocks(stream), op.outer));
  const int64_t pieceLength = std::min(roundUp(share, kShortestPiece), kLongestPiece);
  const bool cuts = op.length > std::max(pieceLength, 4 * kShortestPiece);
  const Rows<T, 1> rows{{op.x.as<T>()}, nullptr, op.outer, op.length, 1, op.outerStride, cuts ? pieceLength : 0};
  const Sink<Fold> sink(stream, op, reducer, rows.tasksPerSlab());
  forEachRow(stream, ReduceBody<T, Fold>{sink}, rows);
  finish(stream, sink);
}

// The columns of all slabs are numbered together, in packs of V.
struct ColumnTiles {
  int width, depth;
  int64_t packs, pieceLength;
  Divider<int64_t> packsPerSlab, tiles;
};

// Rows that a thread has in flight.
template <class T, int V>
constexpr int kColumnBatch = std::min<int>(16, 64 / (V * sizeof(T)));

// A block takes `width` neighbouring packs over one piece of the rows, `depth` rows at a time, so each thread goes down
// one pack of columns. The threads that share a column then meet in shared memory.
template <class T, int V, class Fold>
__global__ void __launch_bounds__(kBlock, 4) reduceColumns(Sink<Fold> sink, ColumnTiles plan) {
  awaitEarlierKernels();
  using State = typename Fold::State;
  using W = Wide<T>;
  constexpr int kBatch = kColumnBatch<T, V>;
  const Reduce& op = sink.op;
  const auto [piece, tile] = plan.tiles(blockIdx.x);
  const int level = threadIdx.x / plan.width;
  const int64_t firstPack = tile * plan.width, pack = firstPack + threadIdx.x % plan.width;

  State states[V] = {};
  if (level < plan.depth && pack < plan.packs) {
    const auto [slab, column] = plan.packsPerSlab(pack);
    const int64_t end = min(op.length, (piece + 1) * plan.pieceLength), step = plan.depth * op.rowStride;
    int64_t row = piece * plan.pieceLength + level;
    const T* from = op.x.as<T>() + slab * op.outerStride + column * V + row * op.rowStride;
    W neutrals[V];
#pragma unroll
    for (W& value : neutrals) value = sink.reducer.neutral();
    const auto padding = Pack<T, V>::of(neutrals);
#pragma unroll 1
    for (; row < end; row += kBatch * plan.depth) {
      const int left = int(min(end - row, int64_t(kBatch * kBlock)));
      Pack<T, V> loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i, from += step) {
        loaded[i] = padding;
        if (i * plan.depth < left) loaded[i] = Pack<T, V>::load(from);
      }
#pragma unroll
      for (int j = 0; j < V; ++j) {
        W values[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) values[i] = convert<W>(loaded[i][j]);
        sink.reducer.fold(states[j], values, uint32_t(row), plan.depth);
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
    sink.put((firstPack * V + column) * sink.pieces + piece, state);
  }
}

template <class T, int V, class Fold>
void launchColumns(Stream& stream, const Reduce& op, Fold reducer, bool mayCut) {
  if constexpr (V > 1) {
    if ((op.inner | op.rowStride | (op.outer > 1 ? op.outerStride : 0)) % V != 0 ||
        !isAligned(op.x.data, V * sizeof(T)))
      return launchColumns < T, V == 8 ? 4 : 1 > (stream, op, reducer, mayCut);
  }
  constexpr int kBatch = kColumnBatch<T, V>;
  const int64_t packsPerSlab = op.inner / V, packs = op.outer * packsPerSlab;
  // Tiles of equal width, up to a warp's, or narrower to make more blocks where rows may not be cut. Short columns
  // have no use for depth, and widen them.
  const int64_t widest = mayCut ? std::max<int64_t>(kWarp, 256 / (V * sizeof(T))) : 4;
  const int64_t evenWidth = divideUp(packsPerSlab, divideUp(packsPerSlab, widest));
  const int64_t usefulDepth = std::clamp<int64_t>(op.length / (4 * kBatch), 1, kBlock);
  const int width = int(std::min(packs, std::max(evenWidth, kBlock / usefulDepth))), depth = kBlock / width;
  const int64_t tiles = divideUp(packs, width), batches = op.length / (depth * kBatch);

  // Short pieces until the card is full once, and beyond that only pieces long enough to hide their ends.
  const int64_t toFill = std::min(4 * stream.properties().multiprocessors / tiles, batches / 2);
  const int64_t toBalance = std::min(plentyOfBlocks(stream) / tiles, batches / 32);
  const int64_t wanted = mayCut && batches > 8 ? std::max<int64_t>({1, toFill, toBalance}) : 1;
  const int64_t pieceLength = roundUp(divideUp(std::max<int64_t>(op.length, 1), wanted), depth * kBatch);
  const Sink<Fold> sink(stream, op, reducer, std::max<int64_t>(1, divideUp(op.length, pieceLength)));
  const int sharedBytes = (V * kBlock + 16) * sizeof(typename Fold::State);
  launch(stream, reduceColumns<T, V, Fold>, {tiles * sink.pieces, kBlock, sharedBytes}, sink,
         ColumnTiles{width, depth, packs, pieceLength, Divider<int64_t>(packsPerSlab), Divider<int64_t>(tiles)});
  finish(stream, sink);
}

void launchReduce(Stream& stream, const Reduce& op, bool mayCut) {
  op.dispatchReducer([&](auto tag, auto reducer) {
    using T = WS_TYPE(tag);
    if (mayCut && op.inner == 1 && op.rowStride == 1)
      launchRows<T>(stream, op, reducer);
    else
      launchColumns<T, kPackLength<T>>(stream, op, reducer, mayCut);
  });
}

}  // namespace

void reduceWithoutScratch(Stream& stream, const Reduce& op) { launchReduce(stream, op, false); }

}  // namespace warpstep::cuda

void warpstep::Reduce::runOnCuda(cuda::Stream& stream) const { cuda::launchReduce(stream, *this, true); }
