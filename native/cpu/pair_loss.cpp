#include "core/ops/pair_loss.h"

#include "core/dispatch.h"
#include "core/parallel.h"

namespace warpstep {
namespace {

// Returns the loss times kSumScale.
template <class W, class Op>
double computeRange(const Op& op, int64_t begin, int64_t end) {
  const W gradFactor = op.template gradFactor<W>();
  const auto at = [](Dense array, int64_t index) { return Floats::load<W>(array.data, array.dtype, index); };
  double sum = 0;
  for (int64_t i = begin; i < end; ++i) {
    const W weight =
        op.weight ? WeightTypes::load<W>(op.weight.data, op.weight.dtype, i / op.weightRun % op.weightCount) : 1;
    const auto [loss, grad] = op.solveElement(at(op.x, i), at(op.target, i), weight * op.template sampleFactor<W>(i),
                                              gradFactor * op.template upstreamAt<W>(i));
    sum += double(kSumScale<W>) * loss;
    if (!op.reduced) op.loss.template as<W>()[i] = loss;
    if (op.grad) Floats::store(op.grad.data, op.grad.dtype, i, grad);
  }
  return sum;
}

}  // namespace

template <class Formula>
void PairLoss<Formula>::runOnCpu() const {
  dispatch(WideFloats{}, loss.dtype, [&](auto tag) {
    const double total = parallelSum(
        size, kElementGrain, [&](int64_t begin, int64_t end) { return computeRange<WS_TYPE(tag)>(*this, begin, end); });
    if (reduced) storeTotal(total);
  });
}

template void PairLoss<SmoothL1>::runOnCpu() const;
template void PairLoss<SoftSigmoidFocal>::runOnCpu() const;

}  // namespace warpstep
