#include "core/ops/reduction.h"

#include <algorithm>
#include <vector>

#include "core/parallel.h"

namespace warpstep {
namespace {

constexpr int64_t kTileColumns = 256;

// Folds rows [begin, end) of `columns` neighbouring columns into a state each.
template <class T, class Fold, class State>
void foldColumns(const Fold& reducer, const T* x, int64_t rowStride, int64_t begin, int64_t end, int64_t columns,
                 State* states) {
  for (int64_t row = begin; row < end; ++row) {
    const T* values = x + row * rowStride;
    for (int64_t i = 0; i < columns; ++i) reducer.fold(states[i], {convert<Wide<T>>(values[i])}, uint32_t(row), 0);
  }
}

// The same for consecutive elements, in several interleaved states so that the loop vectorises.
template <class T, class Fold, class State>
void foldRun(const Fold& reducer, const T* x, int64_t begin, int64_t end, State& state) {
  constexpr int kWays = 8;
  const int64_t whole = begin + (end - begin) / kWays * kWays;
  if (whole > begin) {
    State ways[kWays] = {};
    for (int64_t at = begin; at < whole; at += kWays) {
      for (int i = 0; i < kWays; ++i) reducer.fold(ways[i], {convert<Wide<T>>(x[at + i])}, uint32_t(at + i), 0);
    }
    for (const State& way : ways) state = reducer(state, way);
  }
  foldColumns(reducer, x, 1, whole, end, 1, &state);
}

// A task is a tile of columns over one piece of the rows. Rows are cut only when there are few tiles to share out.
template <class T, class Fold>
void reduce(const Reduce& op, const Fold& reducer) {
  using State = typename Fold::State;
  constexpr int64_t kEnoughTasks = 64;
  const int64_t tiles = divideUp(op.inner, kTileColumns), width = std::min(op.inner, kTileColumns);
  const int64_t results = op.outer * op.inner;
  const int64_t pieces =
      std::clamp<int64_t>(op.length * width / kElementGrain, 1, divideUp(kEnoughTasks, op.outer * tiles));
  const int64_t pieceLength = divideUp(op.length, pieces);
  std::vector<State> partials(pieces > 1 ? pieces * results : 0);

  parallelFor(op.outer * tiles * pieces, grainFor(pieceLength * width), [&](int64_t firstTask, int64_t endTask) {
    State states[kTileColumns];
    for (int64_t task = firstTask; task < endTask; ++task) {
      const int64_t piece = task % pieces, slab = task / pieces / tiles, first = task / pieces % tiles * kTileColumns;
      const int64_t columns = std::min(kTileColumns, op.inner - first), result = slab * op.inner + first;
      const int64_t begin = piece * pieceLength, end = std::min(op.length, begin + pieceLength);
      std::fill_n(states, columns, State{});
      if (begin < end) {
        const T* x = op.x.as<T>() + slab * op.outerStride + first;
        if (op.inner == 1 && op.rowStride == 1)
          foldRun(reducer, x, begin, end, states[0]);
        else
          foldColumns(reducer, x, op.rowStride, begin, end, columns, states);
      }
      if (pieces > 1)
        std::copy_n(states, columns, &partials[piece * results + result]);
      else
        for (int64_t i = 0; i < columns; ++i) op.store(result + i, states[i]);
    }
  });

  for (int64_t result = 0; pieces > 1 && result < results; ++result) {
    State state{};
    for (int64_t piece = 0; piece < pieces; ++piece) state = reducer(state, partials[piece * results + result]);
    op.store(result, state);
  }
}

}  // namespace

void Reduce::runOnCpu() const {
  dispatchReducer([&](auto tag, const auto& fold) { reduce<WS_TYPE(tag)>(*this, fold); });
}

}  // namespace warpstep
