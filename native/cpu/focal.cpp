#include "core/ops/focal.h"

#include <algorithm>

#include "core/dispatch.h"
#include "core/ops/soft_targets.h"
#include "core/parallel.h"

namespace warpstep {
namespace {

struct OneThread {
  static constexpr int member = 0, size = 1;
  template <class Value>
  Value sum(Value value) const {
    return value;
  }
};

// Wider than a row's terms, so that many small ones are not lost beside a large one.
template <class T>
using RowSum = std::conditional_t<std::is_same_v<T, double>, long double, double>;

template <class T, SoftLoss Loss>
double softRowLoss(const SoftmaxFocal& op, int64_t row) {
  SingleClasses<T, double, OneThread> classes(op, {}, row, true);
  return SoftTargetRow<T, double, Loss, decltype(classes), RowSum<T>>(op, classes).solve(row, op.gradFactor<double>());
}

// Each returns its row's loss times kSumScale.
template <class T>
double computeRow(const SigmoidFocal& op, int64_t row) {
  using W = Wide<T>;
  const int32_t label = op.labelOf(row);
  const W weight = op.rowWeight<W>(row, label), gradFactor = op.gradFactor<W>();
  const int64_t start = op.startOf(row);
  const T* logits = op.logitsOf<T>(start, row);
  T* grads = op.gradOf<T>(start, row);
  double total = 0;
  for (int64_t column = 0; column < op.classes; ++column) {
    const int64_t index = start + column * op.inner;
    const W x = convert<W>(logits[column * op.inner]), factor = gradFactor * op.upstreamAt<W>(index);
    const auto [loss, grad] = label < 0            ? LossTerm<W>{}
                              : op.gamma.wide == 2 ? op.solveElement<true>(x, column == label, weight, factor)
                                                   : op.solveElement<false>(x, column == label, weight, factor);
    total += double(kSumScale<W>) * loss;
    if (!op.reduced) op.loss.as<W>()[index] = loss;
    if (grads) grads[column * op.inner] = convert<T>(grad);
  }
  return total;
}

template <class T>
double computeRow(const SoftmaxFocal& op, int64_t row) {
  using W = Wide<T>;
  if (!op.hasHardLabels())
    return kSumScale<W> * (op.isCrossEntropy() ? softRowLoss<T, SoftLoss::CrossEntropy>(op, row)
                                               : softRowLoss<T, SoftLoss::Focal>(op, row));
  const int32_t label = op.labelOf(row);
  const int64_t start = op.startOf(row);
  const auto x = [&, logits = op.logitsOf<T>(start, row)](int64_t i) { return convert<W>(logits[i * op.inner]); };
  T* grad = op.gradOf<T>(start, row);
  SoftmaxRow<W> solved{};
  if (label >= 0) {
    W max = -INFINITY;
    RowSum<T> others = 0;
    if (!op.givenProbabilities) {
      for (int64_t i = 0; i < op.classes; ++i) max = std::max(max, x(i));
      for (int64_t i = 0; i < op.classes; ++i) others += i == label ? 0 : fast::exp(x(i) - max);
    }
    solved = op.solveRow<W>(row, label, x(label), max, W(others), op.gradFactor<W>());
    for (int64_t i = 0; grad && i < op.classes; ++i) {
      const W share = op.givenProbabilities ? x(i) : fast::exp(x(i) - max);
      grad[i * op.inner] = convert<T>(i == label ? solved.label : solved.other * share);
    }
  } else {
    for (int64_t i = 0; grad && i < op.classes; ++i) grad[i * op.inner] = T{};
  }
  if (!op.reduced) op.loss.as<W>()[row] = solved.loss;
  return double(kSumScale<W>) * solved.loss;
}

template <class Op>
void computeRows(const Op& op) {
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    const double total = parallelSum(op.rows, grainFor(op.classes), [&](int64_t begin, int64_t end) {
      double sum = 0;
      for (int64_t row = begin; row < end; ++row) sum += computeRow<WS_TYPE(tag)>(op, row);
      return sum;
    });
    if (op.reduced) op.storeTotal(total);
  });
}

}  // namespace

void SigmoidFocal::runOnCpu() const { computeRows(*this); }

void SoftmaxFocal::runOnCpu() const { computeRows(*this); }

void CountLabels::runOnCpu() const {
  double total = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t label = labels.at(row);
    if (labels.counts(label)) total += weights.of<double>(label);
  }
  storeTotal(total);
}

}  // namespace warpstep
