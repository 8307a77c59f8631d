// Losses that have a term for each element and no use for whole rows: a PairLoss, and the sigmoid focal loss unreduced.
//
// A thread takes a group of four neighbouring elements at a time, and threads stride over the tensor. For aligned
// arrays of the usual dtypes, a group is one access to each. Any others are read element by element.
#include "core/ops/pair_loss.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/float_pack.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"

namespace warpstep::cuda {
namespace {

constexpr int kGroup = 4, kBlocksPerMultiprocessor = 40;

template <class W>
struct Values {
  W at[kGroup];
};

// A group that is whole, within one sample, and aligned in every array. A load gives bits, and `widen` their values:
// widening waits for the load, so it comes after all of them have been issued.
template <class X, class Target>
struct PackedGroup {
  using W = float;
  static constexpr int count = kGroup;
  int64_t first;

  WS_DEVICE PackedGroup(int64_t first, int64_t /*end*/) : first(first) {}

  WS_DEVICE auto loadPrediction(Dense array) const { return Pack<X, kGroup>::load(array.as<X>() + first); }
  WS_DEVICE auto loadTarget(Dense array) const { return Pack<Target, kGroup>::load(array.as<Target>() + first); }
  WS_DEVICE Values<W> loadUpstream(Dense array) const {
    Values<W> values;
    FloatPack<kGroup>::load(array.data, array.dtype, first).widen(array.dtype, values.at);
    return values;
  }
  template <class T>
  WS_DEVICE static Values<W> widen(const Pack<T, kGroup>& pack) {
    Values<W> values;
    pack.widen(values.at);
    return values;
  }
  WS_DEVICE Values<W> sampleFactors(const LossOutputs& op) const {
    const W factor = op.sampleFactor<W>(first);
    return {{factor, factor, factor, factor}};
  }

  WS_DEVICE void storeLoss(Dense array, const Values<W>& values) const {
    Pack<W, kGroup>::of(values.at).store(array.as<W>() + first);
  }
  WS_DEVICE void storeGrad(Dense array, const Values<W>& values) const {
    Pack<X, kGroup>::of(values.at).store(array.as<X>() + first);
  }
};

// Any group, of any dtypes.
template <class Working>
struct LooseGroup {
  using W = Working;
  int64_t first;
  int count;

  WS_DEVICE LooseGroup(int64_t first, int64_t end)
      : first(first), count(end - first < kGroup ? int(end - first) : kGroup) {}

  // Elements past the end repeat the first.
  WS_DEVICE int64_t at(int j) const { return j < count ? first + j : first; }

  WS_DEVICE Values<W> loadPrediction(Dense array) const {
    Values<W> values;
    gather(Floats{}, array, {at(0), at(1), at(2), at(3)}, values.at);
    return values;
  }
  WS_DEVICE Values<W> loadTarget(Dense array) const { return loadPrediction(array); }
  WS_DEVICE Values<W> loadUpstream(Dense array) const { return loadPrediction(array); }
  WS_DEVICE static Values<W> widen(const Values<W>& values) { return values; }
  WS_DEVICE Values<W> sampleFactors(const LossOutputs& op) const {
    return {
        {op.sampleFactor<W>(at(0)), op.sampleFactor<W>(at(1)), op.sampleFactor<W>(at(2)), op.sampleFactor<W>(at(3))}};
  }

  WS_DEVICE void storeLoss(Dense array, const Values<W>& values) const {
    storeGrad({array.data, dtypeOf<W>()}, values);
  }
  WS_DEVICE void storeGrad(Dense array, const Values<W>& values) const {
    withElementType(Floats{}, array.dtype, [&](auto zero) {
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        if (j < count) array.as<decltype(zero)>()[first + j] = convert<decltype(zero)>(values.at[j]);
      }
    });
  }
};

template <class Group, class W>
WS_DEVICE Values<W> gradFactorsOf(const LossOutputs& op, const Group& group, W gradFactor) {
  if (!op.upstream) return {{gradFactor, gradFactor, gradFactor, gradFactor}};
  Values<W> factors = group.loadUpstream(op.upstream);
#pragma unroll
  for (W& factor : factors.at) factor *= gradFactor;
  return factors;
}

// A Solver has `op`, and solve(group, gradFactor, terms). That sets each element's loss and gradient, which start at 0.
template <class Formula>
struct PairSolver {
  PairLoss<Formula> op;
  Divider<int64_t> byRun, byCount;

  template <class W>
  WS_DEVICE void applyWeights(int64_t first, Values<W>& factors) const {
    const auto [run, intoRun] = byRun(first);
    int64_t places[kGroup] = {run < op.weightCount ? run : byCount(run).remainder}, left = op.weightRun - intoRun;
    if (left >= kGroup) {
      const W weight = WeightTypes::load<W>(op.weight.data, op.weight.dtype, places[0]);
#pragma unroll
      for (W& factor : factors.at) factor *= weight;
      return;
    }
#pragma unroll
    for (int j = 1; j < kGroup; ++j) {
      places[j] = places[j - 1];
      if (--left > 0) continue;
      left = op.weightRun;
      places[j] = places[j] + 1 < op.weightCount ? places[j] + 1 : 0;
    }
    W weights[kGroup];
    gather(WeightTypes{}, op.weight, places, weights);
#pragma unroll
    for (int j = 0; j < kGroup; ++j) factors.at[j] *= weights[j];
  }

  template <class Group, class W>
  WS_DEVICE void solve(const Group& group, W gradFactor, LossTerm<W> (&terms)[kGroup]) const {
    Values<W> weights = group.sampleFactors(op);
    if (op.weight) applyWeights(group.first, weights);
    // In a detector nearly every box weighs 0, and then nothing more is read.
    if (weights.at[0] == 0 && weights.at[1] == 0 && weights.at[2] == 0 && weights.at[3] == 0) return;
    const auto loadedX = group.loadPrediction(op.x);
    const auto loadedTarget = group.loadTarget(op.target);
    const Values<W> factors = gradFactorsOf(op, group, gradFactor), x = group.widen(loadedX),
                    target = group.widen(loadedTarget);
#pragma unroll
    for (int j = 0; j < kGroup; ++j) terms[j] = op.solveElement(x.at[j], target.at[j], weights.at[j], factors.at[j]);
  }
};

template <bool Squared>
struct UnreducedSigmoidSolver {
  SigmoidFocal op;
  Divider<int64_t> byClasses;

  template <class Group, class W>
  WS_DEVICE void solve(const Group& group, W gradFactor, LossTerm<W> (&terms)[kGroup]) const {
    const auto loaded = group.loadPrediction(op.logits);
    const Values<W> factors = gradFactorsOf(op, group, gradFactor);
    const auto place = byClasses(group.first);
    // A turn for each row that the group reaches into. `start` is where that row begins, counted from the group.
    int64_t row = place.quotient;
#pragma unroll 1
    for (int start = -int(place.remainder); start < group.count; start += int(op.classes), ++row) {
      const int32_t label = op.labelOf(row);
      const W weight = op.rowWeight<W>(row, label);
      const Values<W> x = group.widen(loaded);
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        const LossTerm<W> term = op.solveElement<Squared>(x.at[j], j - start == label, weight, factors.at[j]);
        if (j >= start) terms[j] = label < 0 ? LossTerm<W>{} : term;
      }
    }
  }
};

// Returns the loss of this thread's groups from `begin` up to `end`, times kSumScale.
template <class Group, class Solver, class W>
WS_DEVICE W solveGroups(const Solver& solver, int64_t begin, int64_t end, W gradFactor) {
  const LossOutputs& op = solver.op;
  W sum = 0;
#pragma unroll 1
  for (int64_t first = begin + (int64_t(blockIdx.x) * kBlock + threadIdx.x) * kGroup; first < end;
       first += int64_t(gridDim.x) * kBlock * kGroup) {
    const Group group(first, end);
    LossTerm<W> terms[kGroup] = {};
    solver.solve(group, gradFactor, terms);
    Values<W> losses, grads;
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      losses.at[j] = terms[j].loss;
      grads.at[j] = terms[j].slope;
      if (j < group.count) sum += kSumScale<W> * terms[j].loss;
    }
    if (!op.reduced) group.storeLoss(op.loss, losses);
    if (op.grad) group.storeGrad(op.grad, grads);
  }
  return sum;
}

template <class Solver, class Group>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(sizeof(typename Group::W) == 8 ? 2 : 5, kBlock))
    solveElements(Solver solver, int64_t size, GridTotal total) {
  awaitEarlierKernels();
  using W = typename Group::W;
  const LossOutputs& op = solver.op;
  const W gradFactor = op.gradFactor<W>();
  // Packed groups leave up to three elements over.
  const int64_t looseFrom = std::is_same_v<Group, LooseGroup<W>> ? 0 : size - size % kGroup;
  W sum = 0;
  if constexpr (!std::is_same_v<Group, LooseGroup<W>>) sum = solveGroups<Group>(solver, 0, looseFrom, gradFactor);
  sum += solveGroups<LooseGroup<W>>(solver, looseFrom, size, gradFactor);
  if (op.reduced) total.add(op, sum);
}

bool isPackable(Dense array) {
  return !array || (NarrowFloats::has(array.dtype) && isAligned(array.data, kGroup * sizeOf(array.dtype)));
}

// Packed kernels are compiled for targets of the prediction's dtype, and with MixedTargets also of float32.
template <bool MixedTargets, class Solver>
void launchElements(Stream& stream, const Solver& solver, int64_t size, Dense x, Dense target,
                    bool groupsSplitSamples) {
  const LossOutputs& op = solver.op;
  auto kernel = op.loss.dtype == DType::Float64 ? solveElements<Solver, LooseGroup<double>>
                                                : solveElements<Solver, LooseGroup<float>>;
  if (!groupsSplitSamples && NarrowFloats::has(x.dtype) && isPackable(x) && isPackable(target) && isPackable(op.loss) &&
      isPackable(op.grad) && isPackable(op.upstream)) {
    dispatch(NarrowFloats{}, x.dtype, [&](auto tag) {
      using X = WS_TYPE(tag);
      if (target.dtype == x.dtype) kernel = solveElements<Solver, PackedGroup<X, X>>;
      if constexpr (MixedTargets) {
        if (target.dtype == DType::Float32) kernel = solveElements<Solver, PackedGroup<X, float>>;
      }
    });
  }
  const GridTotal total(stream, cappedBlocks(stream, divideUp(size, kBlock * kGroup), kBlocksPerMultiprocessor));
  launch(stream, kernel, {total.blocks}, solver, size, total);
  if (op.reduced) total.finish(stream, op);
}

}  // namespace

void launchUnreduced(Stream& stream, const SigmoidFocal& op) {
  dispatchFlag(op.gamma.wide == 2, [&](auto squared) {
    const UnreducedSigmoidSolver<decltype(squared)::value> solver{op, Divider<int64_t>(op.classes)};
    launchElements<false>(stream, solver, op.rows * op.classes, op.logits, op.logits, false);
  });
}

}  // namespace warpstep::cuda

namespace warpstep {

template <class Formula>
void PairLoss<Formula>::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const PairSolver<Formula> solver{*this, Divider<int64_t>(weightRun), Divider<int64_t>(weightCount)};
  const bool groupsSplitSamples = samplesPerItem > 0 && llround(1 / samplesPerItem) % kGroup != 0;
  launchElements<true>(stream, solver, size, x, target, groupsSplitSamples);
}

template void PairLoss<SmoothL1>::runOnCuda(cuda::Stream&) const;
template void PairLoss<SoftSigmoidFocal>::runOnCuda(cuda::Stream&) const;

}  // namespace warpstep
