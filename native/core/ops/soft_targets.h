// The softmax focal loss of one row against any distribution t of targets: soft labels, smoothed ones, or one-hot.
//
// Each class c adds the loss that it would have as the label, times t_c. With s_c that term's slope,
//   dloss/dx_j = p_j Σ s_c - s_j.
// That cancels at the top class when the row is confident, so the top class is summed apart from the rest.
#pragma once

#include "core/ops/focal.h"

namespace warpstep {

// A row is read in units of up to kLength classes. This is the plainest way: one class at a time, in any layout.
template <class T>
struct SingleClasses {
  static constexpr int kLength = 1;
  struct Span {
    int first, count;
  };
  int units;
  int64_t stride;

  WS_INLINE SingleClasses(const SoftmaxFocal& op, const T* /*row*/) : units(int(op.classes)), stride(op.inner) {}
  WS_INLINE Span span(int unit) const { return {unit, 1}; }
  template <class W>
  WS_INLINE static void load(Dense array, int64_t first, int /*count*/, W (&values)[1]) {
    values[0] = Floats::load<W>(array.data, array.dtype, first);
  }
  template <class W>
  WS_INLINE static void store(T* to, int /*count*/, const W (&values)[1]) {
    *to = convert<T>(values[0]);
  }
};

template <class W>
struct Largest {
  W value = -INFINITY;
  WS_INLINE Largest operator+(Largest other) const { return {fmax(value, other.value)}; }
};

// Over the classes whose logit is the row's largest, and over the rest.
template <class W>
struct SplitSum {
  W top = 0, rest = 0;

  WS_INLINE void add(bool isTop, W value) {
    if (isTop)
      top += value;
    else
      rest += value;
  }
  WS_INLINE SplitSum operator+(SplitSum other) const { return {top + other.top, rest + other.rest}; }
};

template <class W>
struct RowSums {
  // Of exp(x - max), and of the terms' slopes.
  SplitSum<W> powers, slopes;
  W loss = 0;

  WS_INLINE RowSums operator+(RowSums other) const {
    return {powers + other.powers, slopes + other.slopes, loss + other.loss};
  }
};

// Without Focal, it is cross entropy on logits. There s_c is t_c, so the pass that sums the powers gives the loss too.
// A Team is the threads that share the row. It has `member`, `size`, and `sum(value)`, which all of them call.
template <class T, class W, bool Focal, class Units, class Team>
class SoftTargetRow {
 public:
  // A row that does not exist only takes part in the team's sums.
  WS_INLINE SoftTargetRow(const SoftmaxFocal& op, const Team& team, int64_t row, bool exists)
      : op_(op),
        team_(team),
        row_(exists ? row : 0),
        start_(op.startOf(row_)),
        units_(op, op.grad ? op.gradOf<T>(start_, row_) : op.logitsOf<T>(start_, row_)),
        exists_(exists),
        label_(!exists      ? -1
               : op.targets ? kNoLabel
                            : op.labelOf(row)) {}

  // Writes the row's results, and returns its loss.
  WS_INLINE W solve(W gradFactor) {
    Largest<W> largest;
    forEachClass<false>([&](W x, W) { largest = largest + Largest<W>{x}; });
    max_ = team_.sum(largest).value;

    RowSums<W> sums;
    forEachClass<!Focal>([&](W x, W target) {
      sums.powers.add(x == max_, fast::exp(x - max_));
      if (!Focal) sums.slopes.add(x == max_, target);
      // A masked class that has no target must not give 0 × ∞.
      if (!Focal && target != 0) sums.loss += target * (max_ - x);
    });
    sums = team_.sum(sums);
    hasOneTop_ = sums.powers.top == 1;
    others_ = sums.powers.rest + (sums.powers.top - 1);
    inverseTotal_ = fast::reciprocal(1 + others_);
    logTotal_ = others_ < 1 ? fast::log1pUnit(others_) : fast::log(1 + others_);
    if constexpr (Focal)
      sums = sumFocalTerms();
    else
      sums.loss += (sums.slopes.top + sums.slopes.rest) * logTotal_;
    if (!exists_) return 0;

    const W weight = op_.alpha.template as<W>() * op_.template sampleFactor<W>(row_);
    const W loss = label_ < 0 ? W(0) : weight * sums.loss;
    if (!op_.reduced && team_.member == 0) op_.loss.template as<Wide<T>>()[row_] = Wide<T>(loss);
    if (op_.grad) writeGradient(sums.slopes, weight * gradFactor * op_.template upstreamAt<W>(row_));
    return loss;
  }

 private:
  static constexpr int N = Units::kLength, kNoLabel = INT32_MAX;

  struct Unit {
    int first, count;
    // Targets are smoothed and weighted. Past `count`, classes are masked and have none.
    W logits[N], targets[N];
  };

  template <bool WithTargets>
  WS_INLINE Unit read(int index) const {
    const auto span = units_.span(index);
    const int64_t place = span.first * units_.stride;
    Unit unit{span.first, span.count, {}, {}};
    Units::load(Dense{const_cast<T*>(op_.template logitsOf<T>(start_, row_)), dtypeOf<T>()}, place, unit.count,
                unit.logits);
    const W share = op_.targetShare.template as<W>(), even = op_.evenShare.template as<W>();
    if (WithTargets && op_.targets) {
      Units::load(op_.targets, start_ + place, unit.count, unit.targets);
      forEachPlace([&](int j) { unit.targets[j] = share * unit.targets[j] + even; });
    } else if (WithTargets) {
      forEachPlace([&](int j) { unit.targets[j] = j == label_ - unit.first ? share + even : even; });
    }
    if (WithTargets && op_.weights.values) {
      W weights[N];
      Units::load(op_.weights.values, unit.first, unit.count, weights);
      forEachPlace([&](int j) { unit.targets[j] *= weights[j]; });
    }
    if (unit.count < N) {
      forEachPlace([&](int j) {
        if (j >= unit.count) unit.logits[j] = -INFINITY, unit.targets[j] = 0;
      });
      // Keeps this a branch, where selects would cost every unit.
      asm volatile("");
    }
    return unit;
  }

  template <class Visit>
  WS_INLINE static void forEachPlace(Visit visit) {
#pragma unroll
    for (int j = 0; j < N; ++j) visit(j);
  }

  // Calls visit(logit, target) for this member's classes, unless the row is ignored.
  template <bool WithTargets, class Visit>
  WS_INLINE void forEachClass(Visit visit) const {
#pragma unroll 1
    for (int index = team_.member; label_ >= 0 && index < units_.units; index += team_.size) {
      const Unit unit = read<WithTargets>(index);
      forEachPlace([&](int j) { visit(unit.logits[j], unit.targets[j]); });
    }
  }

  // Given probabilities are only ever read as single classes.
  WS_INLINE bool hasLogits() const { return !Focal || N > 1 || !op_.givenProbabilities; }
  WS_INLINE W probabilityOf(W x) const { return hasLogits() ? fast::exp(x - max_) * inverseTotal_ : x; }
  // 1 - p
  WS_INLINE W complementOf(W x, W p) const {
    return x == max_ && hasLogits() ? others_ * inverseTotal_ : p > 1 ? W(0) : 1 - p;
  }

  WS_INLINE LossTerm<W> focalTerm(W x, W target) const {
    const W p = probabilityOf(x), surprise = hasLogits() ? (max_ - x) + logTotal_ : W(0) - log(x);
    const auto term =
        detail::softmaxFocalRow<W>(p, complementOf(x, p), surprise, 1, op_.gamma.template as<W>(), target, 1);
    return {target == 0 ? W(0) : term.loss, target == 0 ? W(0) : term.other};
  }

  WS_INLINE RowSums<W> sumFocalTerms() const {
    RowSums<W> sums;
    forEachClass<true>([&](W x, W target) {
      const LossTerm<W> term = focalTerm(x, target);
      sums.loss += term.loss;
      sums.slopes.add(x == max_, term.slope);
    });
    return team_.sum(sums);
  }

  // A member reads only the logits that it overwrites, so the gradient may go in their place.
  WS_INLINE void writeGradient(SplitSum<W> slopes, W factor) const {
    const W all = slopes.top + slopes.rest, topChance = probabilityOf(max_);
    // Classes that tie for the top have p ≤ 1/2, and need no care.
    const W topLogit = hasOneTop_ ? max_ : W(NAN),
            topSlope = topChance * slopes.rest - complementOf(max_, topChance) * slopes.top;
#pragma unroll 1
    for (int index = team_.member; index < units_.units; index += team_.size) {
      const Unit unit = read<true>(index);
      W grads[N] = {};
      if (label_ >= 0) {
        forEachPlace([&](int j) {
          const W x = unit.logits[j], own = Focal ? focalTerm(x, unit.targets[j]).slope : unit.targets[j];
          const W slope = probabilityOf(x) * all - own;
          grads[j] = factor * (x == topLogit ? topSlope : slope);
        });
      }
      Units::store(op_.template gradOf<T>(start_, row_) + unit.first * units_.stride, unit.count, grads);
    }
  }

  const SoftmaxFocal& op_;
  const Team team_;
  const int64_t row_, start_;
  const Units units_;
  const bool exists_;
  // Negative for a row that is ignored.
  const int32_t label_;
  bool hasOneTop_ = false;
  // `others_` is Σ exp(x - max) - 1.
  W max_ = 0, others_ = 0, inverseTotal_ = 0, logTotal_ = 0;
};

}  // namespace warpstep
