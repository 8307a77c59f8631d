// A step is three launches however many tensors there are: measure the gradients (if the norm is needed), plan, update.
// Tensors are cut into chunks of 2048 elements. Measuring gives each chunk a warp, and updating gives it a block whose
// threads take packs of 4 elements in turn. The update moves 28 bytes per float32 element.
#include "core/ops/adam.h"
#include "cuda/kernel/float_pack.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kChunksPerMeasuringBlock = kBlock / kWarp;
// Tuned on an H200: few threads, each with all its loads in flight at once.
constexpr int kUpdateThreads = 128;

template <class T, bool Whole>
WS_DEVICE float sumSquaresOfPacks(const T* grad, int length, float unscale, int lane) {
  constexpr int N = kPackLength<T>, kUnroll = Whole ? 8 : 2;
  float sum = 0;
  for (int base = lane * N; base < length; base += kUnroll * kWarp * N) {
    Pack<T> packs[kUnroll];
    const auto countOf = [&](int i) { return Whole ? N : min(N, length - (base + i * kWarp * N)); };
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) packs[i] = Pack<T>::template load<Whole>(grad + base + i * kWarp * N, countOf(i));
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const float g = j < countOf(i) ? convert<float>(packs[i][j]) * unscale : 0.f;
        sum += g * g;
      }
    }
  }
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
    const T* grad = inGlobalMemory<T>(chunk.entry.grad) + chunk.begin;
    return chunk.length == kChunkSize && isAligned(grad)
               ? sumSquaresOfPacks<T, true>(grad, kChunkSize, float(unscale), lane)
               : sumSquaresOfPacks<T, false>(grad, chunk.length, float(unscale), lane);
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

__global__ void __launch_bounds__(kBlock) measureGradients(AdamTensors tensors, AdamState state, double* partials) {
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

__global__ void planSingleStep(AdamRequest request, AdamPlan* plan) {
  awaitEarlierKernels();
  *plan = request.plan();
}

// Updates `Unroll` packs of N elements from `first` on, one block apart, that lie before `end`. Returns whether every
// element was updated.
template <AdamAction Action, int N, int Unroll>
WS_DEVICE bool updatePacks(const AdamEntry& entry, const AdamPlan& plan, bool readsValues, int64_t first, int64_t end) {
  using Floats32 = Pack<float, N>;
  FloatPack<N> values[Unroll] = {}, grads[Unroll];
  Floats32 ms[Unroll], vs[Unroll], masters[Unroll];
  float *m = inGlobalMemory<float>(entry.m), *v = inGlobalMemory<float>(entry.v),
        *master = static_cast<float*>(entry.master);
#pragma unroll
  for (int i = 0; i < Unroll; ++i) {
    const int64_t at = first + i * kUpdateThreads * N;
    if (at >= end) break;
    ms[i] = Floats32::load(m + at);
    vs[i] = Floats32::load(v + at);
    if (master) masters[i] = Floats32::load(inGlobalMemory<float>(master) + at);
    if (readsValues) values[i] = FloatPack<N>::load(inGlobalMemory<void>(entry.value), entry.valueType, at);
    grads[i] = FloatPack<N>::load(inGlobalMemory<void>(entry.grad), entry.gradType, at);
  }
  // Read only now, so that the data does not wait for it.
  const auto by = plan.narrow;
  const bool expectE5M2 = plan.expectE5M2;
  if (plan.skip) return true;

  bool all = true;
#pragma unroll
  for (int i = 0; i < Unroll; ++i) {
    const int64_t at = first + i * kUpdateThreads * N;
    if (at >= end) break;
    float p[N], g[N], newM[N], newV[N];
    values[i].widen(entry.valueType, p);
    grads[i].widen(entry.gradType, g);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (master) p[j] = readsValues ? reconcile(masters[i][j], p[j], entry.valueType, expectE5M2) : masters[i][j];
      newM[j] = ms[i][j];
      newV[j] = vs[i][j];
      all &= applyAdam(Action, by, DType::Float32, g[j], p[j], newM[j], newV[j]);
    }
    Floats32::of(newM).store(m + at);
    Floats32::of(newV).store(v + at);
    if (master) Floats32::of(p).store(master + at);
    FloatPack<N>::store(entry.value, entry.valueType, at, p);
    if (entry.copy) FloatPack<N>::store(entry.copy, entry.copyType, at, p);
  }
  return all;
}

template <AdamAction Action>
__global__ void __launch_bounds__(kUpdateThreads, 4)
    updateNarrow(AdamTensors tensors, const AdamPlan* plans, bool* overflowed) {
  awaitEarlierKernels();
  constexpr int N = 4, kScalarUnroll = 8;
  const bool valuesWritten = plans->valuesWritten, anyFrozen = plans->anyFrozen;
  const auto chunk = tensors.chunk(blockIdx.x);
  if (chunk.entry.wide) return;
  const AdamPlan& plan = plans[chunk.entry.group];
  if (anyFrozen && plan.skip) return;
  const bool readsValues = valuesWritten || !chunk.entry.master;
  const int64_t packedEnd = chunk.begin + (chunk.entry.aligned ? chunk.length / N * N : 0),
                end = chunk.begin + chunk.length;
  bool all = updatePacks<Action, N, kChunkSize / (kUpdateThreads * N)>(chunk.entry, plan, readsValues,
                                                                       chunk.begin + threadIdx.x * N, packedEnd);
  for (int64_t first = packedEnd + threadIdx.x; first < end; first += kUpdateThreads * kScalarUnroll) {
    all &= updatePacks<Action, 1, kScalarUnroll>(chunk.entry, plan, readsValues, first, end);
  }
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

template <AdamAction Action>
void update(Stream& stream, const AdamTensors& tensors, const AdamPlan* plans, bool* overflowed = nullptr) {
  if (tensors.anyNarrow)
    launch(stream, updateNarrow<Action>, {tensors.chunkCount, kUpdateThreads}, tensors, plans, overflowed);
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
  update<AdamAction::Step>(stream, tensors, plans);
}

void AdamSingleStep::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const auto [plan, overflowed] = plansAnd<bool>(stream, 1, tensors.entryCount);
  launch(stream, planSingleStep, {1, 1}, request, plan);
  if (request.action == AdamAction::Step) return update<AdamAction::Step>(stream, tensors, plan);
  if (request.action == AdamAction::Undo) return update<AdamAction::Undo>(stream, tensors, plan);
  if (tensors.entryCount == 0) return;
  check(cudaMemsetAsync(overflowed, 0, tensors.entryCount, stream.handle()));
  update<AdamAction::ReversibleStep>(stream, tensors, plan, overflowed);
  launch(stream, markOverflows, {divideUp(tensors.entryCount, kBlock)}, tensors, request, overflowed);
}

}  // namespace warpstep
