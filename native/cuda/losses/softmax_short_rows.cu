// The softmax focal loss on rows of up to 8 KB, with labels that may be smoothed. In row_tiles.cuh's frame, a group of
// 1 to 32 lanes takes a row, and sums it by shuffles.
#include <numeric>

#include "cuda/losses/labelled_row.cuh"
#include "cuda/losses/row_pieces.cuh"
#include "cuda/losses/row_tiles.cuh"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

template <bool OneLane>
WS_DEVICE void syncGroup() {
  if (!OneLane) __syncwarp();
}

// Takes the label's logit out and leaves -∞ in its place, which keeps a test for it out of the loops. An ignored row
// gets 1.
template <bool OneLane, class T>
WS_DEVICE Wide<T> takeLabelLogit(const StagedRow<T>& row) {
  const Wide<T> logit = row.label >= 0 ? convert<Wide<T>>(row.x[row.label]) : 1;
  syncGroup<OneLane>();
  if (row.label >= 0 && row.member == 0) row.x[row.label] = convert<T>(-INFINITY);
  syncGroup<OneLane>();
  return logit;
}

// Stores the label's gradient and an unreduced loss, and returns the lane's part of the loss times kSumScale.
template <bool Plain, bool OneLane, class T, class W>
WS_DEVICE W finishRow(const SoftmaxFocal& op, const StagedRow<T>& row, SoftmaxRow<W> solved, bool withGrad) {
  if (withGrad) syncGroup<OneLane>();
  if (withGrad && row.label >= 0 && row.member == 0) row.x[row.label] = convert<T>(solved.label);
  if (!Plain && !op.reduced && row.exists && row.member == 0) op.loss.as<W>()[row.index] = solved.loss;
  return kSumScale<W> * (row.member == 0 ? solved.loss : W(0));
}

// For any row and settings: each pass reads the row from the tile. One lane reads it element by element; a group takes
// its packs in turn, and then the elements at its edges.
template <class T, bool OneLane, bool WithGrad>
struct LoopingSolver {
  using Op = SoftmaxFocal;
  using Element = T;
  using W = Wide<T>;
  static constexpr int kBlocksAtOnce = sizeof(T) == 8 ? 4 : 10;
  static constexpr bool kOneLane = OneLane, kLightArithmetic = false;

  // Calls visit(pack, its place) for this lane's part of the row, in packs of any length.
  template <class Visit>
  WS_DEVICE static void forEachPart(const Op& op, const StagedRow<T>& row, Visit visit) {
    const int classes = int(op.classes);
    const auto visitSingle = [&](T* at) { visit(Pack<T, 1>::load(at), at); };
    // The compiler takes a pack and an element for different memory, so it is kept from moving them past each other.
    asm volatile("" ::: "memory");
    if constexpr (OneLane) {
      T* at = row.x;
#pragma unroll 1
      for (int left = classes; left >= 4; left -= 4, at += 4) {
#pragma unroll
        for (int j = 0; j < 4; ++j) visitSingle(at + j);
      }
      if (classes & 2) visitSingle(at), visitSingle(at + 1);
      if (classes & 1) visitSingle(row.x + classes - 1);
    } else {
      const PackCut<T> cut(row.x, classes);
#pragma unroll 1
      for (int pack = row.member; pack < cut.packs; pack += row.lanes) {
        T* const at = row.x + cut.head + pack * cut.N;
        visit(Pack<T>::load(at), at);
      }
#pragma unroll 1
      for (int edge = row.member; edge < cut.edges; edge += row.lanes) visitSingle(row.x + cut.edgeColumn(edge));
    }
    asm volatile("" ::: "memory");
  }

  WS_DEVICE static W largestOf(const Op& op, const StagedRow<T>& row, W atLeast) {
    forEachPart(op, row, [&](const auto& logits, T*) { atLeast = fmax(atLeast, largestIn(logits)); });
    return reduceLanes(atLeast, row.lanes, Maximum{});
  }

  WS_DEVICE static W sumOfPowers(const Op& op, const StagedRow<T>& row, W shift) {
    const Powers<T> powers(shift);
    W sum = 0;
    forEachPart(op, row, [&](const auto& logits, T*) { powers.addTo(sum, logits); });
    return reduceLanes(sum, row.lanes) * powers.correction();
  }

  template <bool Plain>
  WS_DEVICE static W solve(const Op& op, const StagedRow<T>& row, W gradFactor) {
    const bool smoothed = !Plain && isSmoothed(op), probabilities = !Plain && op.givenProbabilities;
    LabelledSums<W> sums{};
    if (smoothed) {
      sums.shift = largestOf(op, row, -fast::kLargest<W>);
      forEachPart(op, row,
                  [&](const auto& logits, T*) { addGaps(sums.gaps, op.evenShare.as<W>(), sums.shift, logits); });
      sums.gaps = reduceLanes(sums.gaps, row.lanes);
    }
    sums.labelLogit = takeLabelLogit<OneLane>(row);
    if (!smoothed) sums.shift = shiftFrom(sums.labelLogit);
    bool byMax = WithGrad && kGradientNeedsMax<T>;
    if (!byMax) {
      sums.others = sumOfPowers(op, row, sums.shift);
      const bool tooLarge = row.label >= 0 && sums.others > kLargestSumOfPowers;
      byMax = __any_sync(kAllLanes, tooLarge);
    }
    if (byMax) {
      if (!smoothed) sums.shift = largestOf(op, row, sums.shift);
      sums.others = sumOfPowers(op, row, sums.shift);
    }
    const SolvedRow<W> solved = solveLabelled(op, Plain, row.index, row.label, sums, gradFactor);

    if constexpr (WithGrad) {
      const Powers<T> powers(sums.shift);
      const W factor = probabilities ? solved.other : solved.other * powers.correction();
      forEachPart(op, row, [&](auto logits, T* at) {
        W grads[logits.kBytes / sizeof(T)];
        logits.widen(grads);
#pragma unroll
        for (W& value : grads) value = factor * (probabilities ? value : powers(value)) + solved.offset;
        if constexpr (logits.kBytes == sizeof(T))
          *at = row.label < 0 ? T{} : convert<T>(grads[0]);
        else
          (row.label < 0 ? Pack<T>{} : Pack<T>::of(grads)).storeShared(at);
      });
    }
    return finishRow<Plain, OneLane>(op, row, solved, WithGrad);
  }
};

// For the gradient of plain logits, where it pays to hold the row's powers in registers. A lane holds up to Units units
// of N elements: with N = 1 the whole row, and otherwise packs, which the lanes take in turn.
template <class T, int Units, int N>
struct HoldingSolver {
  using Op = SoftmaxFocal;
  using Element = T;
  static constexpr int kHeld = Units * N, kBlocksAtOnce = kHeld > 19 ? 7 : kHeld > 7 ? 8 : 10;
  static constexpr bool kOneLane = N == 1, kLightArithmetic = sizeof(T) == 4;

  template <bool Plain>
  WS_DEVICE static float solve(const Op& op, const StagedRow<T>& row, float gradFactor) {
    const int start = row.member * N, stride = row.lanes * N;
    // An ignored row reads no logits, so its label has probability 1, and its loss is 0.
    const float labelLogit = takeLabelLogit<kOneLane>(row);
    const int left = row.exists ? int(op.classes) - start : 0, readable = row.label >= 0 ? left : 0;
    float values[Units][N], largest = labelLogit, others = 0;
    const auto forEachValue = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) visit(values[i / N][i % N]);
    };
    forEachValue([&](float& value) { value = -INFINITY; });
#pragma unroll
    for (int k = 0; k < Units; ++k) {
      if (k * stride >= readable) continue;
      const T* from = row.x + start + k * stride;
      if constexpr (N == 1)
        values[k][0] = convert<float>(*from);
      else
        Pack<T, N>::load(from).widen(values[k]);
    }
    forEachValue([&](float& value) { largest = fmax(largest, value); });
    largest = reduceLanes(largest, row.lanes, Maximum{});
    forEachValue([&](float& value) { others += value = fast::exp(value - largest); });
    others = reduceLanes(others, row.lanes);
    const auto solved =
        Plain
            ? softmaxRowFromLogits(labelLogit, largest, others, op.gamma.as<float>(), op.alpha.as<float>(), gradFactor)
        : row.label >= 0 ? op.solveRow<float>(row.index, row.label, labelLogit, largest, others, gradFactor)
                         : SoftmaxRow<float>{};
    const float factor = row.label >= 0 ? solved.other : 0.f;
    forEachValue([&](float& value) { value *= factor; });
#pragma unroll
    for (int k = 0; k < Units; ++k) {
      if (k * stride >= left) continue;
      T* to = row.x + start + k * stride;
      if constexpr (N == 1)
        *to = convert<T>(values[k][0]);
      else
        Pack<T, N>::of(values[k]).storeShared(to);
    }
    return finishRow<Plain, kOneLane>(op, row, solved, true);
  }
};

// For two plain logits of 16 bits, which leave time for very few instructions. The label picks each from the row.
template <class T, bool WithGrad>
struct PairSolver {
  using Op = SoftmaxFocal;
  using Element = T;
  static constexpr int kBlocksAtOnce = 10;
  static constexpr bool kOneLane = true, kLightArithmetic = false;

  template <bool Plain>
  WS_DEVICE static float solve(const Op& op, const StagedRow<T>& row, float gradFactor) {
    T &own = row.x[row.label & 1], &other = row.x[~row.label & 1];
    const float labelLogit = convert<float>(own), otherLogit = convert<float>(other);
    const float largest = fmaxf(labelLogit, otherLogit), power = fast::exp(otherLogit - largest);
    const auto solved =
        solveLabelled<float>(op, Plain, row.index, row.label, {labelLogit, largest, power, 0}, gradFactor);
    if (WithGrad) {
      // The two gradients add up to 0.
      const auto grads = Pack<T, 2>::of({solved.label, 0 - solved.label});
      own = grads[0], other = grads[1];
    }
    return finishRow<Plain, true>(op, row, solved, false);
  }
};

template <class T, bool WithGrad>
bool launchLooping(Stream& stream, const SoftmaxFocal& op) {
  constexpr int kBytesPerLane = 256;  // tuned on an H200
  const int64_t rowBytes = op.classes * sizeof(T);
  if (rowBytes > kWarp * kBytesPerLane) return false;
  // Rows of whole packs start on few banks of shared memory, so they are read in packs, and by enough lanes.
  if constexpr (sizeof(T) < 8) {
    if (rowBytes % kPackBytes != 0 && rowBytes <= kBytesPerLane) {
      launchRowTiles<LoopingSolver<T, true, WithGrad>>(stream, op, 0, isPlain(op));
      return true;
    }
  }
  const int64_t nearestPacks = (rowBytes + kPackBytes / 2) / kPackBytes;
  const int forBanks = shiftToSplit(std::gcd<int64_t>(nearestPacks, kPacksPerLine), 2);
  launchRowTiles<LoopingSolver<T, false, WithGrad>>(
      stream, op, std::max(shiftToSplit(rowBytes, kBytesPerLane), forBanks), isPlain(op));
  return true;
}

// Launches the solver with the fewest Units that hold the row, if any does.
template <class T, int N, int... Units>
bool launchHolding(Stream& stream, const SoftmaxFocal& op, int groupShift) {
  const auto tryWith = [&](auto solver) {
    if (op.classes > solver.kHeld << groupShift) return false;
    launchRowTiles<decltype(solver)>(stream, op, groupShift, true);
    return true;
  };
  return (tryWith(HoldingSolver<T, Units, N>{}) || ...);
}

// The rows on which another solver beats the looping one.
template <class T>
bool launchTuned(Stream& stream, const SoftmaxFocal& op) {
  constexpr int N = kPackLength<T>;
  if (op.givenProbabilities || isSmoothed(op)) return false;
  if constexpr (sizeof(T) == 2) {
    if (op.classes == 2) {
      dispatchFlag(bool(op.grad), [&](auto withGrad) {
        launchRowTiles<PairSolver<T, decltype(withGrad)::value>>(stream, op, 0, true);
      });
      return true;
    }
    return op.grad && op.classes % N != 0 && launchHolding<T, 1, 3, 5, 7, 12, 19, 25>(stream, op, 0);
  } else if constexpr (sizeof(T) == 4) {
    constexpr int kUnits = 8;
    return op.grad && op.classes % N == 0 && isAligned(op.logits.data) && op.classes > kWarp * kUnits * N / 2 &&
           launchHolding<T, N, kUnits>(stream, op, __builtin_ctz(kWarp));
  } else {
    return false;
  }
}

}  // namespace

bool launchOnShortRows(Stream& stream, const SoftmaxFocal& op) {
  bool launched = false;
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    launched = launchTuned<T>(stream, op) ||
               (op.grad ? launchLooping<T, true>(stream, op) : launchLooping<T, false>(stream, op));
  });
  return launched;
}

}  // namespace warpstep::cuda
