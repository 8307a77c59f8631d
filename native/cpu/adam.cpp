#include "core/ops/adam.h"

#include <atomic>
#include <vector>

#include "cpu/chunks.h"

namespace warpstep {
namespace {

double measure(const AdamTensors& tensors, const AdamState& state) {
  return parallelSum(tensors.chunkCount, cpu::kChunkGrain, [&](int64_t begin, int64_t end) {
    double total = 0;
    for (int64_t index = begin; index < end; ++index) {
      const auto chunk = tensors.chunk(int32_t(index));
      if (state.isFrozen(chunk.entry.group)) continue;
      const double sum = sumOfSquares(chunk, 1 / state.scale(), 0, 1);
      if (!(sum < INFINITY)) state.noteNonFinite(chunk.entryIndex);
      total += sum;
    }
    return total;
  });
}

// The common case on a CPU, in a loop that the compiler vectorises.
void stepFloat32(const Chunk<AdamEntry>& chunk, const AdamCoefficients<float> by) {
  const auto start = [&](void* array) { return static_cast<float*>(array) + chunk.begin; };
  float *grad = start(chunk.entry.grad), *value = start(chunk.entry.value), *m = start(chunk.entry.m),
        *v = start(chunk.entry.v);
#pragma GCC ivdep
  for (int i = 0; i < chunk.length; ++i) by.step(grad[i] * by.gradFactor, value[i], m[i], v[i]);
}

// Returns whether every element was updated.
bool update(const Chunk<AdamEntry>& chunk, AdamAction action, const AdamPlan& plan) {
  const AdamEntry& entry = chunk.entry;
  const bool allFloat32 = !entry.wide && entry.valueType == DType::Float32 && entry.gradType == DType::Float32;
  if (action == AdamAction::Step && allFloat32 && !entry.copy) return stepFloat32(chunk, plan.narrow), true;
  bool all = true;
  for (int64_t i = chunk.begin; i < chunk.begin + chunk.length; ++i) {
    all &= entry.wide ? applyAdamAt<double>(action, plan, entry, i) : applyAdamAt<float>(action, plan, entry, i);
  }
  return all;
}

}  // namespace

void AdamMeasure::runOnCpu() const { *out = measure(tensors, state); }

void AdamOptimizerStep::runOnCpu() const {
  const double sum = measured ? *measured : control.needsNorm() ? measure(tensors, control) : 0;
  const auto decision = control.decide(sum, tensors);
  if (decision.skip) return;
  std::vector<AdamPlan> plans;
  for (int32_t group = 0; group < control.groupCount; ++group) plans.push_back(control.plan(decision, group));
  cpu::forEachChunk(tensors, [&](const auto& chunk) {
    const AdamPlan& plan = plans[chunk.entry.group];
    if (!plan.skip) update(chunk, AdamAction::Step, plan);
  });
}

void AdamSingleStep::runOnCpu() const {
  const AdamPlan plan = request.plan();
  if (plan.skip) return;
  std::vector<std::atomic<bool>> overflowed(tensors.entryCount);
  cpu::forEachChunk(tensors, [&](const auto& chunk) {
    if (!update(chunk, request.action, plan)) overflowed[chunk.entryIndex] = true;
  });
  if (request.action != AdamAction::ReversibleStep) return;
  for (int32_t index = 0; index < tensors.entryCount; ++index) {
    if (overflowed[index]) request.markOverflow(tensors.entries[index]);
  }
}

}  // namespace warpstep
