#include "binding/call.h"
#include "core/ops/focal.h"
#include "core/ops/pair_loss.h"

namespace warpstep::binding {
namespace {

constexpr int64_t kMaxClasses = int64_t(1) << 30;

struct OutputSizes {
  // What per-sample normalizers are shared out over.
  int64_t items;
  int64_t unreducedLosses, grads;
};

LossOutputs readOutputs(Call& call, OutputSizes sizes, uint32_t lossDTypes, DType gradDType) {
  LossOutputs outputs{};
  outputs.reduced = call.flag();
  if (const int64_t samples = call.count()) {
    outputs.normalizer.value = 1;
    outputs.sampleNormalizers = call.dense(samples, Numbers::kMask);
    outputs.samplesPerItem = sizes.items > 0 ? double(samples) / double(sizes.items) : 0;
  } else {
    outputs.normalizer = call.scalar();
  }
  outputs.loss = call.dense(outputs.reduced ? 1 : sizes.unreducedLosses, lossDTypes);
  outputs.grad = call.optionalDense(sizes.grads, only(gradDType));
  outputs.gradScale = call.scalar();
  outputs.upstream = call.optionalDense(sizes.unreducedLosses, Floats::kMask);
  return outputs;
}

// With no alpha, positives and negatives both weigh 1.
FocalSettings readSettings(Call& call) {
  const double gamma = call.number();
  if (call.skipAbsent()) return {gamma, 1, 1};
  const double alpha = call.number();
  return {gamma, alpha, 1 - alpha};
}

int64_t readIgnoreIndex(Call& call) { return call.skipAbsent() ? -1 : call.count(); }

ClassWeights readWeights(Call& call) {
  const int64_t count = call.count();
  const Dense values = call.optionalDense(count, Floats::kMask);
  require(bool(values) == (count > 0), "expected weights");
  return {values, count};
}

void readShape(Call& call, FocalProblem& op) {
  call.stream();
  op.caller = call.choice<LabelledLoss>();
  op.rows = call.count();
  op.classes = call.count(kMaxClasses);
  op.inner = call.count();
  require(op.classes > 0 && op.inner > 0 && op.rows % op.inner == 0, "expected whole planes of at least one class");
  op.logitGap = call.count();
  op.gradGap = call.count();
  require(op.inner == 1 || op.logitGap + op.gradGap == 0, "expected planes without gaps");
}

// Of the logits or their gradient, with `gap` elements between rows.
int64_t spanOf(const FocalProblem& op, int64_t gap = 0) {
  return op.rows > 0 ? times(op.rows, op.classes + gap) - gap : 0;
}

// What follows the logits and labels.
void readRest(Call& call, FocalProblem& op, int64_t unreducedLosses, int64_t grads) {
  op.weights = readWeights(call);
  static_cast<FocalSettings&>(op) = readSettings(call);
  const DType dtype = op.logits.dtype;
  static_cast<LossOutputs&>(op) = readOutputs(call, {op.rows, unreducedLosses, grads}, only(wideOf(dtype)), dtype);
  op.faults = call.faults();
}

// Everything but the formula's own settings.
template <class Formula>
PairLoss<Formula> readPairLoss(Call& call) {
  PairLoss<Formula> op{};
  call.stream();
  op.size = call.count();
  op.x = call.dense(op.size, Floats::kMask);
  op.target = call.dense(op.size, Floats::kMask);
  op.weightRun = call.count();
  op.weightCount = call.count();
  require(op.weightRun > 0 && op.weightCount > 0, "expected at least one weight");
  op.weight = call.optionalDense(op.size > 0 ? op.weightCount : 0, WeightTypes::kMask);
  static_cast<LossOutputs&>(op) = readOutputs(call, {op.size, op.size, op.size}, WideFloats::kMask, op.x.dtype);
  return op;
}

}  // namespace

WS_EXPORT_ENUM(LabelledLoss);

WS_EXPORT(sigmoidFocalLoss) {
  SigmoidFocal op{};
  readShape(call, op);
  op.logits = call.dense(spanOf(op, op.logitGap), Floats::kMask);
  op.labels = {call.dense(op.rows, Integers::kMask), op.classes + 1, readIgnoreIndex(call)};
  readRest(call, op, spanOf(op), spanOf(op, op.gradGap));
  call.submit(op);
}

WS_EXPORT(softmaxFocalLoss) {
  SoftmaxFocal op{};
  readShape(call, op);
  op.givenProbabilities = call.flag();
  const double smoothing = call.number();
  op.targetShare = 1 - smoothing;
  op.evenShare = smoothing / double(op.classes);
  op.logits = call.dense(spanOf(op, op.logitGap), Floats::kMask);
  op.targets = call.optionalDense(spanOf(op), Floats::kMask);
  op.labels = {call.optionalDense(op.rows, Integers::kMask), op.classes, readIgnoreIndex(call)};
  require(bool(op.targets) != bool(op.labels.values), "expected labels or targets");
  readRest(call, op, op.rows, spanOf(op, op.gradGap));
  require(!op.weights.values || op.weights.count == op.classes, "expected a weight for each class");
  call.submit(op);
}

WS_EXPORT(softSigmoidFocalLoss) {
  auto op = readPairLoss<SoftSigmoidFocal>(call);
  op.formula.settings = readSettings(call);
  call.submit(op);
}

WS_EXPORT(smoothL1Loss) {
  auto op = readPairLoss<SmoothL1>(call);
  const double beta = call.number();
  op.formula = {beta, beta > 0 ? 1 / beta : 0};
  call.submit(op);
}

WS_EXPORT(countLabels) {
  call.stream();
  const int64_t rows = call.count();
  const Labels labels{call.dense(rows, Integers::kMask), call.count(), readIgnoreIndex(call)};
  call.submit(CountLabels{rows, labels, readWeights(call), call.dense(1, WideFloats::kMask)});
}

}  // namespace warpstep::binding
