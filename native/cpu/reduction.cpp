#include "core/ops/reduction.h"

#include <algorithm>
#include <vector>

#include "core/parallel.h"

namespace warpstep {
namespace {

constexpr int64_t kTileColumns = 256;

// The values that a reducer folds, from one column of one slab on.
template <class T, class Fold>
struct Values {
  const T* starts[Fold::kInputs];
  int64_t rowStrides[Fold::kInputs];

  Values(const Reduce& op, int64_t slab, int64_t column) {
    for (int i = 0; i < Fold::kInputs; ++i) {
      starts[i] = op.inputs[i].as<T>() + slab * op.inputs[i].outerStride + column;
      rowStrides[i] = op.inputs[i].rowStride;
    }
  }

  WS_INLINE Wide<T> operator()(int64_t row, int64_t column) const {
    auto value = convert<Wide<T>>(starts[0][row * rowStrides[0] + column]);
    if constexpr (Fold::kInputs > 1) value *= convert<Wide<T>>(starts[1][row * rowStrides[1] + column]);
    return value;
  }
};

// Folds rows [begin, end) of `columns` neighbouring columns into a state each.
template <class T, class Fold, class State>
void foldColumns(const Fold& reducer, Values<T, Fold> x, int64_t begin, int64_t end, int64_t columns, State* states) {
  for (int64_t row = begin; row < end; ++row) {
    for (int64_t i = 0; i < columns; ++i) reducer.fold(states[i], {x(row, i)}, uint32_t(row), 0);
  }
}

// The same for consecutive elements, in several interleaved states so that the loop vectorises.
template <class T, class Fold, class State>
void foldRun(const Fold& reducer, Values<T, Fold> x, int64_t begin, int64_t end, State& state) {
  constexpr int kWays = 8;
  const int64_t whole = begin + (end - begin) / kWays * kWays;
  if (whole > begin) {
    State ways[kWays] = {};
    for (int64_t at = begin; at < whole; at += kWays) {
      for (int i = 0; i < kWays; ++i) reducer.fold(ways[i], {x(0, at + i)}, uint32_t(at + i), 0);
    }
    for (const State& way : ways) state = reducer(state, way);
  }
  foldColumns(reducer, x, whole, end, 1, &state);
}

// A task is a tile of columns over one piece of the rows. Rows are cut only when there are few tiles to share out.
template <class T, class Fold>
void reduce(const Reduce& op, const Fold& reducer) {
  using State = typename Fold::State;
  constexpr int64_t kEnoughTasks = 64;
  const int64_t tiles = divideUp(op.inner, kTileColumns), width = std::min(op.inner, kTileColumns);
  const int64_t columnsInAll = op.outer * op.inner, results = op.results();
  const int64_t pieces =
      std::clamp<int64_t>(op.length * width / kElementGrain, 1, divideUp(kEnoughTasks, op.outer * tiles));
  const int64_t pieceLength = divideUp(op.length, pieces);
  std::vector<State> partials(pieces * op.repeats > 1 ? pieces * columnsInAll : 0);

  parallelFor(op.outer * tiles * pieces, grainFor(pieceLength * width), [&](int64_t firstTask, int64_t endTask) {
    State states[kTileColumns];
    for (int64_t task = firstTask; task < endTask; ++task) {
      const int64_t piece = task % pieces, slab = task / pieces / tiles, first = task / pieces % tiles * kTileColumns;
      const int64_t columns = std::min(kTileColumns, op.inner - first), result = slab * op.inner + first;
      const int64_t begin = piece * pieceLength, end = std::min(op.length, begin + pieceLength);
      std::fill_n(states, columns, State{});
      if (begin < end) {
        const Values<T, Fold> x(op, slab, first);
        if (op.reducesRuns())
          foldRun(reducer, x, begin, end, states[0]);
        else
          foldColumns(reducer, x, begin, end, columns, states);
      }
      if (!partials.empty())
        std::copy_n(states, columns, &partials[piece * columnsInAll + result]);
      else
        for (int64_t i = 0; i < columns; ++i) op.store(result + i, states[i]);
    }
  });

  for (int64_t result = 0; !partials.empty() && result < results; ++result) {
    State state{};
    for (size_t at = result; at < partials.size(); at += results) state = reducer(state, partials[at]);
    op.store(result, state);
  }
}

}  // namespace

void Reduce::runOnCpu() const {
  dispatchReducer([&](auto tag, const auto& fold) { reduce<WS_TYPE(tag)>(*this, fold); });
}

void ExtremeBackward::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    // A task is one row of a slab, or a whole slab if it must count its ties first.
    const int64_t rowsEach = countsTies ? length : 1;
    parallelFor(outer * length / rowsEach, grainFor(rowsEach * inner), [&](int64_t begin, int64_t end) {
      int64_t slab = begin * rowsEach / length, rowInSlab = begin * rowsEach % length;
      const auto isPicked = [&](int64_t at, int64_t result) {
        return isTie(convert<W>(x.as<T>()[at + slab * gap]), convert<W>(picked.as<T>()[result]));
      };
      W counted = 1;
      for (int64_t row = begin * rowsEach; row < end * rowsEach; ++row) {
        if (countsTies && rowInSlab == 0) {
          counted = 0;
          for (int64_t at = row; at < row + length; ++at) counted += isPicked(at, slab);
        }
        for (int64_t at = row * inner, result = slab * inner; at < (row + 1) * inner; ++at, ++result) {
          W share = 0;
          if (isPicked(at, result)) {
            const W count = ties ? TypeList<uint8_t, W>::template load<W>(ties.data, ties.dtype, result) : counted;
            share = convert<W>(grad.as<T>()[result]) / count;
          }
          out.as<T>()[at] = convert<T>(share);
        }
        if (++rowInSlab == length) rowInSlab = 0, ++slab;
      }
    });
  });
}

}  // namespace warpstep
