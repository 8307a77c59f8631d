// The softmax focal loss of one row against any distribution t of targets: soft labels, smoothed ones, or one-hot.
//
// Each class c adds the loss that it would have as the label, times t_c. With s_c that term's slope,
//   dloss/dx_j = p_j Σ s_c - s_j.
// That cancels at the top class when the row is confident, so the top class is kept out of every sum.
//
// A Team is the threads that share the row. It has `member`, `size`, and `sum(value)`, which all of them call.
#pragma once

#include "core/ops/focal.h"

namespace warpstep {

// The largest logit, its class, and Σ exp(x - max) over the other classes.
template <class W>
struct RowPeak {
  W max = -INFINITY, others = 0;
  int32_t top = INT32_MAX;

  // Symmetric to the bit, so that all members of a team agree.
  WS_INLINE RowPeak operator+(RowPeak other) const {
    const bool leads = max > other.max || (max == other.max && top < other.top);
    const RowPeak high = leads ? *this : other, low = leads ? other : *this;
    const W drop = max == other.max ? W(1) : fast::exp(low.max - high.max);
    return {high.max, high.others + (low.others + 1) * drop, high.top};
  }
};

template <class W>
struct SlopeSums {
  W loss = 0, top = 0, others = 0;

  WS_INLINE SlopeSums operator+(SlopeSums other) const {
    return {loss + other.loss, top + other.top, others + other.others};
  }
};

template <class T, class W, class Team>
class SoftTargetRow {
 public:
  // A row that does not exist only takes part in the team's sums.
  WS_INLINE SoftTargetRow(const SoftmaxFocal& op, const Team& team, int64_t row, bool exists)
      : op_(op),
        team_(team),
        row_(exists ? row : 0),
        start_(op.startOf(row_)),
        exists_(exists),
        label_(!exists      ? -1
               : op.targets ? kNoLabel
                            : op.labelOf(row)) {}

  // Writes the row's results, and returns its loss.
  WS_INLINE W solve(W gradFactor) {
    findPeak();
    SlopeSums<W> sums;
    forEachClass<true>([&](int column, W x, W target) {
      const LossTerm<W> term = termOf(column, x, target);
      sums.loss += term.loss;
      sums.top += column == peak_.top ? term.slope : 0;
      sums.others += column == peak_.top ? 0 : term.slope;
    });
    sums = team_.sum(sums);
    if (!exists_) return 0;

    const W weight = op_.alpha.template as<W>() * op_.template sampleFactor<W>(row_);
    const W loss = label_ < 0 ? W(0) : weight * sums.loss;
    if (!op_.reduced && team_.member == 0) op_.loss.template as<Wide<T>>()[row_] = Wide<T>(loss);
    if (op_.grad) writeGradient(sums, weight * gradFactor * op_.template upstreamAt<W>(row_));
    return loss;
  }

 private:
  static constexpr int kNoLabel = INT32_MAX, kLoadsAtOnce = 4;

  // Calls visit(column, logit, weighted target) for this member's classes, unless the row is ignored.
  template <bool WithTargets, class Visit>
  WS_INLINE void forEachClass(Visit visit) const {
    const T* logits = op_.template logitsOf<T>(start_, row_);
    const int classes = label_ < 0 ? 0 : int(op_.classes);
    for (int first = team_.member; first < classes; first += kLoadsAtOnce * team_.size) {
      int64_t columns[kLoadsAtOnce], places[kLoadsAtOnce];
      T x[kLoadsAtOnce];
      W targets[kLoadsAtOnce] = {}, weights[kLoadsAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        columns[i] = first + i * team_.size < classes ? first + i * team_.size : first;
        places[i] = columns[i] * op_.inner;
        x[i] = logits[places[i]];
      }
      if (WithTargets && op_.targets) gather(Floats{}, op_.targets.from(start_), places, targets);
      if (WithTargets && op_.weights.values) gather(Floats{}, op_.weights.values, columns, weights);
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        const int column = first + i * team_.size;
        const W own = column == label_ ? W(1) : targets[i];
        const W target = op_.targetShare.template as<W>() * own + op_.evenShare.template as<W>();
        if (column < classes) visit(column, convert<W>(x[i]), op_.weights.values ? target * weights[i] : target);
      }
    }
  }

  WS_INLINE void findPeak() {
    forEachClass<false>([&](int column, W x, W) { peak_ = peak_ + RowPeak<W>{x, 0, column}; });
    peak_ = team_.sum(peak_);
    inverseTotal_ = fast::reciprocal(1 + peak_.others);
    logTotal_ = peak_.others < 1 ? fast::log1pUnit(peak_.others) : fast::log(1 + peak_.others);
  }

  WS_INLINE W probabilityOf(W x) const { return op_.givenProbabilities ? x : fast::exp(x - peak_.max) * inverseTotal_; }
  // 1 - p
  WS_INLINE W complementOf(int column, W p) const {
    return column == peak_.top && !op_.givenProbabilities ? peak_.others * inverseTotal_ : p > 1 ? W(0) : 1 - p;
  }

  WS_INLINE LossTerm<W> termOf(int column, W x, W target) const {
    // A masked class that has no target must not give 0 × ∞.
    if (target == 0) return {};
    const W surprise = op_.givenProbabilities ? W(0) - log(x) : (peak_.max - x) + logTotal_;
    const W gamma = op_.gamma.template as<W>();
    if (gamma == 0) return {target * surprise, target};
    const W p = probabilityOf(x);
    const SoftmaxRow<W> term = detail::softmaxFocalRow<W>(p, complementOf(column, p), surprise, 1, gamma, target, 1);
    return {term.loss, term.other};
  }

  // A member reads only the logits that it overwrites, so the gradient may go in their place.
  WS_INLINE void writeGradient(SlopeSums<W> sums, W factor) const {
    T* grad = op_.template gradOf<T>(start_, row_);
    if (label_ < 0) {
      for (int column = team_.member; column < op_.classes; column += team_.size) grad[column * op_.inner] = T{};
    }
    forEachClass<true>([&](int column, W x, W target) {
      const W p = probabilityOf(x);
      const W slope = column == peak_.top ? p * sums.others - complementOf(column, p) * sums.top
                                          : p * (sums.others + sums.top) - termOf(column, x, target).slope;
      grad[column * op_.inner] = convert<T>(factor * slope);
    });
  }

  const SoftmaxFocal& op_;
  const Team team_;
  const int64_t row_, start_;
  const bool exists_;
  // Negative for a row that is ignored.
  const int32_t label_;
  RowPeak<W> peak_;
  W inverseTotal_ = 0, logTotal_ = 0;
};

}  // namespace warpstep
