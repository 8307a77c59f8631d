// A step is three launches however many tensors there are: measure the gradients (if the norm is needed), plan, update.
// Tensors are cut into chunks of 2048 elements. Measuring gives each chunk a warp, and updating gives it a block whose
// threads take 4 elements at a time. The update moves 28 bytes per float32 element.
#include "core/ops/adam.h"
#include "cuda/kernel/float_access.cuh"
#include "cuda/kernel/prefetch.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kChunksPerMeasuringBlock = kBlock / kWarp;
// Tuned on an H200. Each thread has all its loads in flight at once. Sparing L2 slows the bus by 2%, which pays only
// while L2 can hold a good part of the gradients.
template <bool SparesL2>
constexpr int kUpdateThreads = SparesL2 ? 256 : 128;
constexpr int32_t kMostChunksToSpareL2 = 1 << 14;

// A warp takes the aligned packs in turn, and the few elements before and after them one to a lane.
template <class T>
WS_DEVICE float sumSquares(const T* grad, int length, float unscale, int lane) {
  constexpr int N = kPackLength<T>, kUnroll = 8;
  const int head = min(length, (N - Window<N, int>(grad, length).lead) % N), packs = (length - head) / N;
  const int loose = lane < head ? lane : lane + packs * N;
  const T edge = loose < length ? grad[loose] : T{};
  float sum = 0;
  const auto add = [&](T value) {
    const float g = convert<float>(value) * unscale;
    sum += g * g;
  };
#pragma unroll 1
  for (int base = lane; base < packs; base += kUnroll * kWarp) {
    Pack<T> loaded[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i)
      loaded[i] = Pack<T>::load(grad + head + base * N + i * kWarp * N, base + i * kWarp < packs ? N : 0);
#pragma unroll
    for (const Pack<T>& pack : loaded) {
#pragma unroll
      for (int j = 0; j < N; ++j) add(pack[j]);
    }
  }
  add(edge);
  return sum;
}

// A warp for each chunk, so that a thread has many loads in flight for each look at the table.
WS_DEVICE double measureChunk(const AdamTensors& tensors, const AdamState& state) {
  const int32_t index = blockIdx.x * kChunksPerMeasuringBlock + threadIdx.x / kWarp;
  if (index >= tensors.chunkCount) return 0;
  const int lane = threadIdx.x % kWarp;
  const double unscale = 1 / state.scale();
  const bool anyFrozen = state.flags->anyFrozen;
  const auto chunk = tensors.chunk(index);
  if (anyFrozen && state.isFrozen(chunk.entry.group)) return 0;
  const auto sumAs = [&](auto zero) {
    using T = decltype(zero);
    return sumSquares(inGlobalMemory<T>(chunk.entry.grad) + chunk.begin, chunk.length, float(unscale), lane);
  };
  if (!chunk.entry.wide) {
    const DType dtype = chunk.entry.gradType;
    const float sum = dtype == DType::Float32   ? sumAs(float{})
                      : dtype == DType::Float16 ? sumAs(Half{})
                                                : sumAs(BFloat16{});
    if (__all_sync(kAllLanes, sum < INFINITY)) return sum;
    // Only a NaN gradient makes a NaN here, so bad batches need no second look.
    if (__any_sync(kAllLanes, sum != sum)) {
      if (lane == 0) state.noteNonFinite(chunk.entryIndex);
      return NAN;
    }
  }
  // In float64, which also tells a sum that overflowed from a square that did.
  const double sum = sumOfSquares(chunk, unscale, lane, kWarp);
  if (__any_sync(kAllLanes, !(sum < INFINITY)) && lane == 0) state.noteNonFinite(chunk.entryIndex);
  return sum;
}

struct Measured {
  double* out;
  WS_DEVICE void storeTotal(double total) const { *out = total; }
};

__global__ void __launch_bounds__(kBlock, 4) measureGradients(AdamTensors tensors, AdamState state, double* partials) {
  awaitEarlierKernels();
  const double sum = reduceBlock(measureChunk(tensors, state));
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

int64_t measuringBlocks(const AdamTensors& tensors) { return divideUp(tensors.chunkCount, kChunksPerMeasuringBlock); }

__global__ void __launch_bounds__(512) planOptimizerStep(AdamControl control, AdamTensors tensors,
                                                         const double* partials, int64_t count, AdamPlan* plans) {
  awaitEarlierKernels();
  __shared__ AdamDecision decision;
  const double sumOfSquares = sumPartials(partials, count);
  if (threadIdx.x == 0) decision = control.decide(sumOfSquares, tensors);
  __syncthreads();
  for (int32_t group = threadIdx.x; group < control.groupCount; group += blockDim.x)
    plans[group] = control.plan(decision, group);
}

__global__ void planSingleStep(AdamRequest request, AdamPlan* plan, bool* overflowed, int32_t flagsToClear) {
  awaitEarlierKernels();
  for (int32_t i = threadIdx.x; i < flagsToClear; i += blockDim.x) overflowed[i] = false;
  if (threadIdx.x == 0) *plan = request.plan();
}

// Where the update reads a parameter from.
WS_DEVICE Dense sourceOf(const AdamEntry& entry) {
  return entry.master ? Dense{entry.master, DType::Float32} : Dense{entry.value, entry.valueType};
}

// Returns whether all the thread's elements were updated.
template <AdamAction Action, class Access, int Threads>
WS_DEVICE bool updateChunk(const Chunk<AdamEntry>& chunk, const AdamPlan& plan) {
  constexpr int kUnroll = kChunkSize / (Threads * kAtOnce);
  constexpr DType kState = DType::Float32;
  const AdamEntry& entry = chunk.entry;
  const Dense source = sourceOf(entry);
  const auto accessFor = [&](int i) {
    const int offset = i * Threads * kAtOnce + threadIdx.x * Access::kThreadStride;
    return Access{chunk.begin + offset, chunk.length - offset};
  };
  typename Access::Raw ps[kUnroll], grads[kUnroll], ms[kUnroll], vs[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const Access access = accessFor(i);
    if (access.left <= 0) break;
    ms[i] = access.load(entry.m, kState);
    vs[i] = access.load(entry.v, kState);
    ps[i] = access.load(source.data, source.dtype);
    grads[i] = access.load(entry.grad, entry.gradType);
  }
  // Read only now, so that the data does not wait for it.
  const auto by = plan.narrow;
  if (plan.skip) return true;

  bool all = true;
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const Access access = accessFor(i);
    if (access.left <= 0) break;
    float p[kAtOnce], g[kAtOnce], m[kAtOnce], v[kAtOnce];
    Access::widen(ps[i], source.dtype, p);
    Access::widen(grads[i], entry.gradType, g);
    Access::widen(ms[i], kState, m);
    Access::widen(vs[i], kState, v);
#pragma unroll
    for (int j = 0; j < kAtOnce; ++j) {
      if (access.has(j)) all &= applyAdam(Action, by, kState, g[j], p[j], m[j], v[j]);
    }
    access.store(entry.m, kState, m);
    access.store(entry.v, kState, v);
    if (entry.master) access.store(entry.master, kState, p);
    access.store(entry.value, entry.valueType, p);
    if (entry.copy) access.store(entry.copy, entry.copyType, p);
  }
  return all;
}

// Replaces the masters of values that someone else has written. The whole block calls it.
template <int Threads>
WS_DEVICE void adoptWrittenValues(const Chunk<AdamEntry>& chunk, bool expectE5M2) {
  constexpr int kUnroll = 4;
  const AdamEntry& entry = chunk.entry;
  // The update's other loads would otherwise start only after these.
  if (threadIdx.x == 0) {
    const int gradBytes = entry.gradType == DType::Float32 ? 4 : 2;
    prefetchToL2(static_cast<float*>(entry.m) + chunk.begin, chunk.length * sizeof(float));
    prefetchToL2(static_cast<float*>(entry.v) + chunk.begin, chunk.length * sizeof(float));
    prefetchToL2(static_cast<char*>(entry.grad) + chunk.begin * gradBytes, chunk.length * gradBytes);
  }
  float* masters = inGlobalMemory<float>(entry.master) + chunk.begin;
  const uint16_t* values = inGlobalMemory<uint16_t>(entry.value) + chunk.begin;
#pragma unroll 1
  for (int base = threadIdx.x; base < chunk.length; base += kUnroll * Threads) {
    const auto placeOf = [&](int i) { return base + i * Threads < chunk.length ? base + i * Threads : base; };
    float kept[kUnroll];
    uint16_t bits[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) kept[i] = masters[placeOf(i)], bits[i] = values[placeOf(i)];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const float value = entry.valueType == DType::Float16 ? convert<float>(bitCast<Half>(bits[i]))
                                                            : convert<float>(bitCast<BFloat16>(bits[i]));
      const float chosen = reconcile(kept[i], value, entry.valueType, expectE5M2);
      if (chosen != kept[i]) masters[placeOf(i)] = chosen;
    }
  }
  __syncthreads();
}

// Blocks go from the last chunk to the first, since L2 still holds the gradients that were measured last. With
// SparesL2, the update's own traffic does not push them out.
template <AdamAction Action, bool SparesL2>
__global__ void __launch_bounds__(kUpdateThreads<SparesL2>, SparesL2 ? 4 : 5)
    updateNarrow(AdamTensors tensors, const AdamPlan* plans, bool* overflowed) {
  constexpr int kThreads = kUpdateThreads<SparesL2>;
  // Only the planning kernel can still be running, and it does not write the table.
  const auto chunk = tensors.chunk(tensors.chunkCount - 1 - blockIdx.x);
  awaitEarlierKernels();
  const bool valuesWritten = plans->valuesWritten, anyFrozen = plans->anyFrozen;
  if (chunk.entry.wide) return;
  const AdamPlan& plan = plans[chunk.entry.group];
  if (anyFrozen && plan.skip) return;
  if (valuesWritten && chunk.entry.master && !plan.skip) adoptWrittenValues<kThreads>(chunk, plan.expectE5M2);
  const bool all = chunk.entry.aligned && chunk.length % kAtOnce == 0
                       ? updateChunk<Action, Packed<SparesL2>, kThreads>(chunk, plan)
                       : updateChunk<Action, Spread<kThreads>, kThreads>(chunk, plan);
  if (Action == AdamAction::ReversibleStep && !all) overflowed[chunk.entryIndex] = true;
}

__global__ void __launch_bounds__(kBlock)
    updateWide(AdamTensors tensors, AdamAction action, const AdamPlan* plans, bool* overflowed) {
  awaitEarlierKernels();
  const auto chunk = tensors.chunk(blockIdx.x);
  const AdamPlan& plan = plans[chunk.entry.group];
  if (!chunk.entry.wide || plan.skip) return;
  bool all = true;
  for (int i = threadIdx.x; i < chunk.length; i += kBlock)
    all &= applyAdamAt<double>(action, plan, chunk.entry, chunk.begin + i);
  if (action == AdamAction::ReversibleStep && !all) overflowed[chunk.entryIndex] = true;
}

// A launch of its own, so that the mark comes after every ordinary write to the copy.
__global__ void markOverflows(AdamTensors tensors, AdamRequest request, const bool* overflowed) {
  awaitEarlierKernels();
  const int32_t index = blockIdx.x * kBlock + threadIdx.x;
  if (index < tensors.entryCount && overflowed[index]) request.markOverflow(tensors.entries[index]);
}

template <AdamAction Action, bool SparesL2 = false>
void update(Stream& stream, const AdamTensors& tensors, const AdamPlan* plans, bool* overflowed = nullptr) {
  if (tensors.anyNarrow)
    launch(stream, updateNarrow<Action, SparesL2>, {tensors.chunkCount, kUpdateThreads<SparesL2>}, tensors, plans,
           overflowed);
  if (tensors.anyWide) launch(stream, updateWide, {tensors.chunkCount}, tensors, Action, plans, overflowed);
}

// Plans, followed by `count` elements of T.
template <class T>
std::pair<AdamPlan*, T*> plansAnd(Stream& stream, int32_t groups, int64_t count) {
  auto* plans = stream.scratch<AdamPlan>(groups + divideUp(count * sizeof(T), sizeof(AdamPlan)));
  return {plans, reinterpret_cast<T*>(plans + groups)};
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

void AdamMeasure::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const int64_t blocks = measuringBlocks(tensors);
  double* partials = stream.scratch<double>(blocks);
  launch(stream, measureGradients, {blocks}, tensors, state, partials);
  launch(stream, finishTotal<Measured>, {1, threadsToSum(blocks)}, Measured{out}, partials, blocks);
}

void AdamOptimizerStep::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const int64_t blocks = control.needsNorm() && !measured ? measuringBlocks(tensors) : 0;
  const auto [plans, partials] = plansAnd<double>(stream, control.groupCount, blocks);
  launch(stream, measureGradients, {blocks}, tensors, AdamState(control), partials);
  const int threads = std::min(512, threadsToSum(std::max<int64_t>(blocks, control.groupCount)));
  launch(stream, planOptimizerStep, {1, threads}, control, tensors, measured ? measured : partials,
         measured ? int64_t(1) : blocks, plans);
  if (control.needsNorm() && tensors.chunkCount <= kMostChunksToSpareL2)
    return update<AdamAction::Step, true>(stream, tensors, plans);
  update<AdamAction::Step>(stream, tensors, plans);
}

void AdamSingleStep::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const auto [plan, overflowed] = plansAnd<bool>(stream, 1, tensors.entryCount);
  const bool reversible = request.action == AdamAction::ReversibleStep;
  launch(stream, planSingleStep, {1, reversible ? kBlock : 1}, request, plan, overflowed,
         reversible ? tensors.entryCount : 0);
  if (request.action == AdamAction::Step) return update<AdamAction::Step>(stream, tensors, plan);
  if (request.action == AdamAction::Undo) return update<AdamAction::Undo>(stream, tensors, plan);
  update<AdamAction::ReversibleStep>(stream, tensors, plan, overflowed);
  launch(stream, markOverflows, {divideUp(tensors.entryCount, kBlock)}, tensors, request, overflowed);
}

}  // namespace warpstep
