#include "core/ops/focal.h"

#include <algorithm>

#include "core/dispatch.h"
#include "core/parallel.h"

namespace warpstep {
namespace {

// Each returns its row's loss.
template <class T>
double computeRow(const SigmoidFocal& op, int64_t row) {
  using W = Wide<T>;
  const int32_t label = op.checked(op.rawLabel(row), row, FaultKind::SigmoidLabel);
  const W weight = op.weightOf<W>(label), gradFactor = op.gradFactor<W>();
  double total = 0;
  for (int64_t column = 0, index = row * op.classes; column < op.classes; ++column, ++index) {
    const W x = convert<W>(op.logits.as<T>()[index]), factor = gradFactor * op.upstreamAt<W>(index);
    const auto [loss, grad] = label < 0            ? SigmoidTerm<W>{}
                              : op.gamma.wide == 2 ? op.solveElement<true>(x, column == label, weight, factor)
                                                   : op.solveElement<false>(x, column == label, weight, factor);
    total += loss;
    if (!op.reduced) op.loss.as<W>()[index] = loss;
    if (op.grad) op.grad.as<T>()[index] = convert<T>(grad);
  }
  return total;
}

template <class T>
double computeRow(const SoftmaxFocal& op, int64_t row) {
  using W = Wide<T>;
  const int32_t label = op.checked(op.rawLabel(row), row, FaultKind::SoftmaxLabel);
  const T* x = op.logits.as<T>() + row * op.classes;
  T* grad = op.grad ? op.grad.as<T>() + row * op.classes : nullptr;
  SoftmaxRow<W> solved{};
  if (label >= 0) {
    W max = -INFINITY;
    // Wider than the terms, so that many small ones are not lost beside a large one.
    std::conditional_t<std::is_same_v<W, double>, long double, double> others = 0;
    if (!op.givenProbabilities) {
      for (int64_t i = 0; i < op.classes; ++i) max = std::max(max, convert<W>(x[i]));
      for (int64_t i = 0; i < op.classes; ++i) others += i == label ? 0 : fast::exp(convert<W>(x[i]) - max);
    }
    solved = op.solveRow<W>(row, label, convert<W>(x[label]), max, W(others), op.gradFactor<W>());
    for (int64_t i = 0; grad && i < op.classes; ++i) {
      const W share = op.givenProbabilities ? convert<W>(x[i]) : fast::exp(convert<W>(x[i]) - max);
      grad[i] = convert<T>(i == label ? solved.label : solved.other * share);
    }
  } else if (grad) {
    std::fill_n(grad, op.classes, T{});
  }
  if (!op.reduced) op.loss.as<W>()[row] = solved.loss;
  return solved.loss;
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

void CountPositives::runOnCpu() const {
  int64_t positives = 0;
  for (int64_t i = 0; i < count; ++i) positives += isPositive(i);
  *out.as<float>() = float(positives);
}

}  // namespace warpstep
