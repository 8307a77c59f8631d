// The softmax focal loss of one row against any distribution t of targets: soft labels, smoothed ones, or one-hot.
//
// Each class c adds the loss that it would have as the label, times t_c. With s_c that term's slope,
//   dloss/dx_j = p_j Σ s_c - s_j.
// That cancels at the top class when the row is confident, so the top class is summed apart from the rest.
#pragma once

#include "core/ops/focal.h"

namespace warpstep {

// In cross entropy on logits s_c is t_c, so the pass that sums the powers gives the loss too. Squared is γ = 2 on
// logits.
enum class SoftLoss { CrossEntropy, Squared, Focal };

template <class W>
struct LargestLogit {
  W value = -INFINITY;
  WS_INLINE LargestLogit operator+(LargestLogit other) const { return {fmax(value, other.value)}; }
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

// The sums of one pass: of exp(x - max), of the terms' slopes, and of their losses.
template <class W>
struct RowSums {
  SplitSum<W> powers, slopes;
  W loss = 0;

  WS_INLINE RowSums operator+(RowSums other) const {
    return {powers + other.powers, slopes + other.slopes, loss + other.loss};
  }
};

template <class W>
WS_INLINE W smoothed(const SoftmaxFocal& op, W target) {
  return op.targetShare.as<W>() * target + op.evenShare.as<W>();
}

// A row's classes in any layout, read one at a time. A Team is the threads that share the row and take its classes in
// turn. It has `member`, `size`, and `sum(value)`, which all of them call.
template <class T, class W, class Team>
struct SingleClasses {
  static constexpr bool kMayBeProbabilities = true;
  static constexpr int32_t kNoLabel = INT32_MAX;
  const SoftmaxFocal& op;
  Team team;
  const T* logits;
  T* grad;
  Dense targets;
  int64_t stride;
  int count;
  // Negative for a row that is ignored or does not exist.
  int32_t label;

  // A row that does not exist has no classes, and only takes part in the team's sums.
  WS_INLINE SingleClasses(const SoftmaxFocal& op, const Team& team, int64_t row, bool exists)
      : op(op), team(team), stride(op.inner), count(exists ? int(op.classes) : 0) {
    const int64_t start = op.startOf(row);
    logits = op.logitsOf<T>(start, row), grad = op.gradOf<T>(start, row),
    targets = op.targets ? op.targets.from(start) : Dense{};
    label = !exists ? -1 : op.targets ? kNoLabel : op.labelOf(row);
  }

  WS_INLINE bool isIgnored() const { return label < 0; }
  WS_INLINE bool leads() const { return count > 0 && team.member == 0; }

  WS_INLINE W findLargest() {
    LargestLogit<W> largest;
    forEach<false>([&](W x, W, bool) { largest = largest + LargestLogit<W>{x}; });
    return team.sum(largest).value;
  }

  // Calls visit(logit, target, mayBeTop) for this member's classes, unless the row is ignored.
  template <bool WithTargets, class Visit>
  WS_INLINE void forEach(Visit visit) const {
#pragma unroll 1
    for (int column = team.member; !isIgnored() && column < count; column += team.size)
      visit(convert<W>(logits[column * stride]), WithTargets ? targetAt(column) : W(0), true);
  }

  // A member reads only the logits that it overwrites, so the gradient may go in their place.
  template <class GradientOf>
  WS_INLINE void writeGradient(GradientOf gradientOf) const {
#pragma unroll 1
    for (int column = team.member; column < count; column += team.size) {
      const W x = convert<W>(logits[column * stride]);
      grad[column * stride] = convert<T>(isIgnored() ? W(0) : gradientOf(x, targetAt(column), true));
    }
  }

  WS_INLINE W targetAt(int column) const {
    const W own = op.targets ? Floats::load<W>(targets.data, targets.dtype, column * stride) : W(column == label);
    return smoothed(op, own) * op.weights.of<W>(column);
  }
};

// Classes has the methods of SingleClasses. It may pass `mayBeTop` as false for all but one of the largest logits: a
// class that ties for the top has p ≤ 1/2, and needs no care. Terms are computed in W, and added up in Sum.
template <class T, class W, SoftLoss Loss, class Classes, class Sum = W>
class SoftTargetRow {
 public:
  WS_INLINE SoftTargetRow(const SoftmaxFocal& op, Classes& classes) : op_(op), classes_(classes) {}

  // Writes the row's results, and returns its loss in the thread that leads.
  WS_INLINE W solve(int64_t row, W gradFactor) {
    max_ = classes_.findLargest();

    RowSums<Sum> sums;
    classes_.template forEach<!kFocal>([&](W x, W target, bool mayBeTop) {
      const W gap = max_ - x;
      sums.powers.add(mayBeTop && x == max_, fast::exp(-gap));
      if (!kFocal) sums.slopes.add(mayBeTop && x == max_, target);
      // A masked class that has no target must not give 0 × ∞.
      if (!kFocal && target != 0) sums.loss += target * gap;
    });
    if constexpr (kFocal)
      sums.powers = classes_.team.sum(sums.powers);
    else
      sums = classes_.team.sum(sums);
    hasOneTop_ = sums.powers.top == 1;
    others_ = W(sums.powers.rest + (sums.powers.top - 1));
    inverseTotal_ = fast::reciprocal(1 + others_);
    logTotal_ = others_ < 1 ? fast::log1pUnit(others_) : fast::log(1 + others_);
    scaledLogTotal_ = logTotal_ * inverseTotal_;
    if (Loss == SoftLoss::Squared && !op_.grad)
      sumFocalTerms<false>(sums);
    else if (kFocal)
      sumFocalTerms<true>(sums);
    else
      sums.loss += (sums.slopes.top + sums.slopes.rest) * logTotal_;

    const W weight = op_.alpha.template as<W>() * op_.template sampleFactor<W>(row);
    const W loss = classes_.isIgnored() || !classes_.leads() ? W(0) : weight * W(sums.loss);
    if (!op_.reduced && classes_.leads()) op_.loss.template as<Wide<T>>()[row] = Wide<T>(loss);
    if (op_.grad)
      writeGradient({W(sums.slopes.top), W(sums.slopes.rest)}, weight * gradFactor * op_.template upstreamAt<W>(row));
    return loss;
  }

 private:
  static constexpr bool kFocal = Loss != SoftLoss::CrossEntropy;

  struct TermSums {
    SplitSum<Sum> slopes;
    Sum loss = 0;
    WS_INLINE TermSums operator+(TermSums other) const { return {slopes + other.slopes, loss + other.loss}; }
  };

  WS_INLINE bool hasLogits() const {
    return Loss != SoftLoss::Focal || !Classes::kMayBeProbabilities || !op_.givenProbabilities;
  }
  WS_INLINE W probabilityOf(W x) const { return hasLogits() ? fast::exp(-(max_ - x)) * inverseTotal_ : x; }
  // 1 - p
  WS_INLINE W complementOf(W p, bool isTop) const {
    return !hasLogits() ? (p > 1 ? W(0) : 1 - p) : isTop ? others_ * inverseTotal_ : 1 - p;
  }

  // The loss is for a target other than 0. Squared leaves it times `inverseTotal_`, which saves a multiplication.
  WS_INLINE LossTerm<W> focalTerm(W x, W target, bool isTop) const {
    const W p = probabilityOf(x), q = complementOf(p, isTop);
    if constexpr (Loss == SoftLoss::Squared) {
      const W gap = max_ - x, surprise = gap * inverseTotal_ + scaledLogTotal_;
      // -p log p is under 0.4, and saturating it turns a masked class's 0 × ∞ into 0.
      return {target * q * q * surprise, target * q * (q + 2 * fast::saturate(fast::exp(-gap) * surprise))};
    } else {
      const W surprise = hasLogits() ? (max_ - x) + logTotal_ : W(0) - log(x);
      const auto term = detail::softmaxFocalRow<W>(p, q, surprise, 1, op_.gamma.template as<W>(), target, 1);
      return {term.loss, target == 0 ? W(0) : term.other};
    }
  }

  template <bool WithSlopes>
  WS_INLINE void sumFocalTerms(RowSums<Sum>& into) const {
    TermSums sums;
    classes_.template forEach<true>([&](W x, W target, bool mayBeTop) {
      const LossTerm<W> term = focalTerm(x, target, mayBeTop && x == max_);
      if (target != 0) sums.loss += term.loss;
      if (WithSlopes) sums.slopes.add(mayBeTop && x == max_, term.slope);
    });
    sums = classes_.team.sum(sums);
    into.slopes = sums.slopes, into.loss = Loss == SoftLoss::Squared ? sums.loss * (1 + others_) : sums.loss;
  }

  WS_INLINE void writeGradient(SplitSum<W> slopes, W factor) const {
    const W all = slopes.top + slopes.rest, topChance = probabilityOf(max_);
    const W perPower = all * inverseTotal_,
            topSlope = topChance * slopes.rest - complementOf(topChance, true) * slopes.top;
    classes_.writeGradient([&](W x, W target, bool mayBeTop) {
      const bool isTop = mayBeTop && x == max_;
      const W own = kFocal ? focalTerm(x, target, isTop).slope : target;
      const W slope = hasLogits() ? fast::exp(-(max_ - x)) * perPower - own : x * all - own;
      return factor * (isTop && hasOneTop_ ? topSlope : slope);
    });
  }

  const SoftmaxFocal& op_;
  Classes& classes_;
  bool hasOneTop_ = false;
  // `others_` is Σ exp(x - max) - 1.
  W max_ = 0, others_ = 0, inverseTotal_ = 0, logTotal_ = 0, scaledLogTotal_ = 0;
};

}  // namespace warpstep
