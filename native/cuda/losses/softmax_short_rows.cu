// The softmax focal loss on rows that a warp can hold in registers. In row_tiles.cuh's frame, a group of 1 to 32 lanes
// takes a row, and finds its maximum and its sum by shuffles.
#include <numeric>

#include "cuda/losses/row_tiles.cuh"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kLongestRunOfOneLane = 7;

// A lane holds up to Units units of N elements. With N = 1 it takes a run of neighbouring elements, whose odd length
// keeps the lanes on different banks of shared memory. Otherwise a unit is a pack, and the lanes take packs in turn.
template <class T, int Units, int N>
struct SoftmaxSolver {
  using Op = SoftmaxFocal;
  using Element = T;
  using W = Wide<T>;
  static constexpr int kHeld = Units * N, kBlocksAtOnce = sizeof(T) == 8 ? 2 : kHeld > 19 ? 7 : kHeld > 7 ? 8 : 10;
  static constexpr bool kOneLane = N == 1 && Units <= kLongestRunOfOneLane, kLightArithmetic = sizeof(T) == 4;

  template <bool Plain>
  WS_DEVICE static W solve(const Op& op, const StagedRow<T>& row, W gradFactor) {
    const bool counts = row.label >= 0, leads = row.member == 0, probabilities = !Plain && op.givenProbabilities;
    const int start = row.member * (N == 1 ? Units : N), stride = N == 1 ? 1 : row.lanes * N;
    const auto syncGroup = [] {
      if (!kOneLane) __syncwarp();
    };
    // The label's logit is taken out and -∞ left in its place, which keeps a test for it out of the loops. An ignored
    // row reads no logits, so its label has probability 1, and its loss is 0.
    const W labelValue = counts ? convert<W>(row.x[row.label]) : W(1);
    syncGroup();
    if (counts && leads) row.x[row.label] = convert<T>(-INFINITY);
    syncGroup();

    const int left = row.exists ? int(op.classes) - start : 0, readable = counts ? left : 0;
    W values[Units][N], largest = labelValue, others = 0;
    const auto forEachValue = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) visit(values[i / N][i % N]);
    };
    forEachValue([&](W& value) { value = probabilities ? W(0) : W(-INFINITY); });
#pragma unroll
    for (int k = 0; k < Units; ++k) {
      if (k * stride >= readable) continue;
      const T* from = row.x + start + k * stride;
      if constexpr (N == 1)
        values[k][0] = convert<W>(*from);
      else
        Pack<T, N>::load(from).widen(values[k]);
    }
    if (!probabilities) {
      forEachValue([&](W& value) { largest = fmax(largest, value); });
      largest = reduceLanes(largest, row.lanes, Maximum{});
      forEachValue([&](W& value) { others += value = fast::exp(value - largest); });
      others = reduceLanes(others, row.lanes);
    }
    const auto solved =
        Plain    ? softmaxRowFromLogits(labelValue, largest, others, op.gamma.as<W>(), op.alpha.as<W>(), gradFactor)
        : counts ? op.solveRow<W>(row.index, row.label, labelValue, largest, others, gradFactor)
                 : SoftmaxRow<W>{};
    const W factor = counts ? solved.other : W(0);
    forEachValue([&](W& value) { value *= factor; });
#pragma unroll
    for (int k = 0; k < Units; ++k) {
      if (k * stride >= left) continue;
      T* to = row.x + start + k * stride;
      if constexpr (N == 1)
        *to = convert<T>(values[k][0]);
      else
        Pack<T, N>::of(values[k]).storeShared(to);
    }
    syncGroup();
    if (counts && leads) row.x[row.label] = convert<T>(solved.label);
    if (!Plain && !op.reduced && row.exists && leads) op.loss.as<W>()[row.index] = solved.loss;
    return kSumScale<W> * (leads ? solved.loss : W(0));
  }
};

// Launches the solver with the fewest Units that hold the row, if any does.
template <class T, int N, int... Units>
bool launchSmallest(Stream& stream, const SoftmaxFocal& op, int groupShift) {
  const auto tryWith = [&](auto solver) {
    if (op.classes > solver.kHeld << groupShift || (solver.kOneLane && groupShift > 0)) return false;
    launchRowTiles<decltype(solver)>(stream, op, groupShift, !op.givenProbabilities);
    return true;
  };
  return (tryWith(SoftmaxSolver<T, Units, N>{}) || ...);
}

template <class T>
bool launchFor(Stream& stream, const SoftmaxFocal& op) {
  constexpr int N = kPackLength<T>;
  if constexpr (sizeof(T) == 8) {
    return launchSmallest<T, 1, 17>(stream, op, shiftToSplit(op.classes, 17));
  } else {
    if (op.classes % N == 0 && isAligned(op.logits.data)) {
      return launchSmallest<T, N, 1, 2, 4, 32 / N>(stream, op, shiftToSplit(op.classes / N, 4));
    }
    // Rows whose length is a multiple of many words start on few banks, so fewer of them are taken at once.
    const int rowsPerBank = int(std::gcd<int64_t>(op.classes * sizeof(T), 128) / 4);
    return launchSmallest<T, 1, 2, 3, 5, 7, 11, 17, 19, 25, 33>(
        stream, op, std::max(shiftToSplit(op.classes, 33), shiftToSplit(rowsPerBank, 4)));
  }
}

}  // namespace

bool launchOnShortRows(Stream& stream, const SoftmaxFocal& op) {
  bool launched = false;
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) { launched = launchFor<WS_TYPE(tag)>(stream, op); });
  return launched;
}

}  // namespace warpstep::cuda
