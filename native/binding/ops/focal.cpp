#include "core/ops/focal.h"

#include "binding/call.h"

namespace warpstep::binding {
namespace {

constexpr int64_t kMaxClasses = int64_t(1) << 30;

FocalProblem readProblem(Call& call, bool lossPerElement) {
  call.stream();
  FocalProblem problem{};
  problem.rows = call.count();
  problem.classes = call.count(kMaxClasses);
  require(problem.classes > 0, "expected at least one class");
  const int64_t size = times(problem.rows, problem.classes), losses = lossPerElement ? size : problem.rows;
  problem.logits = call.dense(size, Floats::kMask);
  problem.labels = call.dense(problem.rows, Integers::kMask);
  problem.weightCount = call.count();
  problem.weight = call.optionalDense(problem.weightCount, Floats::kMask);
  require(problem.weight || problem.weightCount == 0, "expected weights");
  problem.gamma = call.number();
  problem.alpha = call.number();
  problem.oneMinusAlpha = 1 - problem.alpha.wide;
  problem.reduced = call.flag();
  problem.normalizer = call.scalar();
  problem.loss = call.dense(problem.reduced ? 1 : losses, only(wideOf(problem.logits.dtype)));
  problem.grad = call.optionalDense(size, only(problem.logits.dtype));
  problem.gradScale = call.scalar();
  problem.upstream = call.optionalDense(losses, Floats::kMask);
  problem.faults = call.faults();
  return problem;
}

}  // namespace

WS_EXPORT(sigmoidFocalLoss) { call.submit(SigmoidFocal{readProblem(call, true)}); }

WS_EXPORT(softmaxFocalLoss) { call.submit(SoftmaxFocal{readProblem(call, false), call.flag()}); }

WS_EXPORT(countPositives) {
  call.stream();
  const int64_t count = call.count();
  call.submit(
      CountPositives{count, call.count(), call.dense(count, Integers::kMask), call.dense(1, only(DType::Float32))});
}

}  // namespace warpstep::binding
