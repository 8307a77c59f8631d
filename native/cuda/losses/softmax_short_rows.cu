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
        constexpr int kLength = decltype(logits)::kBytes / sizeof(T);
        W grads[kLength];
        logits.widen(grads);
#pragma unroll
        for (W& value : grads) value = factor * (probabilities ? value : powers(value)) + solved.offset;
        if constexpr (kLength == 1)
          *at = row.label < 0 ? T() : convert<T>(grads[0]);
        else
          (row.label < 0 ? Pack<T>() : Pack<T>::of(grads)).storeShared(at);
      });
    }
    return finishRow<Plain, OneLane>(op, row, solved, WithGrad);
  }
};

// For the gradient of plain float32 logits, on aligned rows of more than half of kMostClasses. A warp holds the row's
// powers in registers, and its lanes take the packs in turn.
struct WarpSolver {
  using Op = SoftmaxFocal;
  using Element = float;
  static constexpr int N = kPackLength<float>, kPacks = 8, kMostClasses = kWarp * kPacks * N, kBlocksAtOnce = 7;
  static constexpr bool kOneLane = false, kLightArithmetic = true;

  template <bool Plain>
  WS_DEVICE static float solve(const Op& op, const StagedRow<float>& row, float gradFactor) {
    const float labelLogit = takeLabelLogit<false>(row);
    float values[kPacks][N], largest = labelLogit, others = 0;
    const auto forEachValue = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < kPacks * N; ++i) visit(values[i / N][i % N]);
    };
    const auto forEachPack = [&](auto visit) {
#pragma unroll
      for (int k = 0; k < kPacks; ++k) {
        const int column = (k * kWarp + row.member) * N;
        if (k < kPacks / 2 || column < int(op.classes)) visit(row.x + column, values[k]);
      }
    };
    forEachValue([&](float& value) { value = -INFINITY; });
    // Of an ignored row, only the label's logit counts. Its probability is then 1, and all else 0.
    if (row.label >= 0) forEachPack([&](const float* at, float(&pack)[N]) { Pack<float>::load(at).widen(pack); });
    forEachValue([&](float& value) { largest = fmax(largest, value); });
    largest = reduceLanes(largest, kWarp, Maximum{});
    forEachValue([&](float& value) { others += value = fast::exp(value - largest); });
    const auto solved = solveLabelled<float>(op, Plain, row.index, row.label,
                                             {labelLogit, largest, reduceLanes(others), 0}, gradFactor);
    forEachValue([&](float& value) { value *= solved.other; });
    forEachPack([&](float* at, const float(&pack)[N]) { Pack<float>::of(pack).storeShared(at); });
    return finishRow<Plain, false>(op, row, solved, true);
  }
};

// For the gradient of a few plain logits of 16 bits. A lane holds the row's powers in registers, and moves the row in
// words: from Least to Most of them, and in a row of odd length one more element, before or after them.
template <class T, int Least, int Most>
struct LaneSolver {
  using Op = SoftmaxFocal;
  using Element = T;
  static constexpr int kBlocksAtOnce = Most > 9 ? 8 : Most > 6 ? 9 : 10;
  static constexpr bool kOneLane = true, kLightArithmetic = false;

  template <bool Plain>
  WS_DEVICE static float solve(const Op& op, const StagedRow<T>& row, float gradFactor) {
    using Word = Pack<T, 2>;
    const int classes = int(op.classes), head = !isAligned(row.x, sizeof(Word));
    T* const single = head ? row.x : row.x + classes - 1;
    float powers[Most][2] = {}, singlePower = 0;
    // The compiler takes a word and an element for different memory, so it is kept from moving them past each other.
    const auto forEachWord = [&](auto visit) {
      asm volatile("" ::: "memory");
#pragma unroll
      for (int k = 0; k < Most; ++k) {
        if (k < Least || k < classes / 2) visit(row.x + head + 2 * k, powers[k]);
      }
      asm volatile("" ::: "memory");
    };
    const auto sumOfPowers = [&](float shift) {
      const Powers<T> powerOf(shift);
      float sum = singlePower = classes & 1 ? powerOf(convert<float>(*single)) : 0.f;
      forEachWord([&](const T* at, float(&pair)[2]) {
        Word::load(at).widen(pair);
        sum += pair[0] = powerOf(pair[0]);
        sum += pair[1] = powerOf(pair[1]);
      });
      return sum * powerOf.correction();
    };

    LabelledSums<float> sums{takeLabelLogit<true>(row)};
    sums.shift = shiftFrom(sums.labelLogit), sums.others = sumOfPowers(sums.shift);
    if (__any_sync(kAllLanes, row.label >= 0 && sums.others > kLargestSumOfPowers)) {
      sums.shift = fmax(sums.shift, convert<float>(*single));
      forEachWord([&](const T* at, float(&)[2]) { sums.shift = fmax(sums.shift, largestIn(Word::load(at))); });
      sums.others = sumOfPowers(sums.shift);
    }
    const auto solved = solveLabelled(op, Plain, row.index, row.label, sums, gradFactor);
    const float factor = solved.other * Powers<T>(sums.shift).correction();
    if (classes & 1) *single = row.label < 0 ? T{} : convert<T>(factor * singlePower);
    forEachWord([&](T* at, const float(&pair)[2]) {
      *reinterpret_cast<uint32_t*>(at) = row.label < 0 ? 0 : Word::of({factor * pair[0], factor * pair[1]}).words[0];
    });
    return finishRow<Plain, true>(op, row, solved, true);
  }
};

// For two plain logits of 16 bits, which leave time for very few instructions. The label picks each from the row.
template <class T, bool WithGrad>
struct TwoClassSolver {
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

// Launches the first LaneSolver whose words, Most or one of More, hold the row, if any does.
template <class T, int Least, int Most, int... More>
bool launchInLanes(Stream& stream, const SoftmaxFocal& op) {
  if (op.classes / 2 <= Most) {
    launchRowTiles<LaneSolver<T, Least, Most>>(stream, op, 0, isPlain(op));
    return true;
  }
  if constexpr (sizeof...(More) > 0)
    return launchInLanes<T, Most + 1, More...>(stream, op);
  else
    return false;
}

// The rows on which another solver beats the looping one.
template <class T>
bool launchTuned(Stream& stream, const SoftmaxFocal& op) {
  constexpr int N = kPackLength<T>;
  if (op.givenProbabilities || isSmoothed(op)) return false;
  if constexpr (sizeof(T) == 2) {
    if (op.classes == 2) {
      dispatchFlag(bool(op.grad), [&](auto withGrad) {
        launchRowTiles<TwoClassSolver<T, decltype(withGrad)::value>>(stream, op, 0, true);
      });
      return true;
    }
    const bool inWords = op.classes > 2 && (op.classes % 2 == 1 || isAligned(op.logits.data, 4));
    return op.grad && inWords && op.classes % N != 0 && launchInLanes<T, 1, 1, 2, 3, 6, 9, 12>(stream, op);
  } else if constexpr (sizeof(T) == 4) {
    const bool fillsWarp = op.classes > WarpSolver::kMostClasses / 2 && op.classes <= WarpSolver::kMostClasses;
    if (!op.grad || !fillsWarp || op.classes % N != 0 || !isAligned(op.logits.data)) return false;
    launchRowTiles<WarpSolver>(stream, op, __builtin_ctz(kWarp), isPlain(op));
    return true;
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
