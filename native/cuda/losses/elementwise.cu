// Losses that have a term for each element and no use for whole rows: a PairLoss, and the sigmoid focal loss unreduced.
//
// A thread takes four neighbouring elements at a time, and threads stride over the tensor. Dtypes are known only at
// run time, since a prediction, its target and its upstream gradient may each have another.
#include "core/ops/pair_loss.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/float_pack.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"

namespace warpstep::cuda {
namespace {

constexpr int kGroup = 4, kBlocksPerMultiprocessor = 64;

// A thread's elements. Packed says that they are all there, that W is float, and that they are aligned in every array.
template <class W, bool Packed>
struct Group {
  int64_t first;
  int count;

  struct Widened {
    W values[kGroup];
  };
  // Widening waits for a load, so it is a step of its own.
  using Loaded = std::conditional_t<Packed, FloatPack<kGroup>, Widened>;

  // Those past the end repeat the first.
  WS_DEVICE int64_t at(int j) const { return Packed || j < count ? first + j : first; }

  WS_DEVICE Loaded load(Dense array) const {
    if constexpr (Packed) {
      return Loaded::load(array.data, array.dtype, first);
    } else {
      Loaded loaded;
      gather(Floats{}, array, {at(0), at(1), at(2), at(3)}, loaded.values);
      return loaded;
    }
  }

  WS_DEVICE static Widened widen(const Loaded& loaded, DType dtype) {
    if constexpr (Packed) {
      Widened widened;
      loaded.widen(dtype, widened.values);
      return widened;
    } else {
      return loaded;
    }
  }

  WS_DEVICE void store(Dense array, const W (&values)[kGroup]) const {
    if constexpr (Packed) {
      FloatPack<kGroup>::store(array.data, array.dtype, first, values);
    } else {
#pragma unroll
      for (int j = 0; j < kGroup; ++j) {
        if (j < count) Floats::store(array.data, array.dtype, first + j, values[j]);
      }
    }
  }
};

// A Solver has `op`, and solve(group, gradFactors, terms), which gives each element's loss and gradient.
template <class Formula>
struct PairSolver {
  PairLoss<Formula> op;
  Divider<int64_t> byRun, byCount;

  template <class W, bool Packed>
  WS_DEVICE void readWeights(const Group<W, Packed>& group, W (&weights)[kGroup]) const {
    const auto [run, intoRun] = byRun(group.first);
    int64_t places[kGroup] = {byCount(run).remainder}, left = op.weightRun - intoRun;
    if (left >= kGroup) {
      const W weight = WeightTypes::load<W>(op.weight.data, op.weight.dtype, places[0]);
#pragma unroll
      for (W& each : weights) each = weight;
      return;
    }
#pragma unroll
    for (int j = 1; j < kGroup; ++j) {
      places[j] = places[j - 1];
      if (--left > 0) continue;
      left = op.weightRun;
      places[j] = places[j] + 1 < op.weightCount ? places[j] + 1 : 0;
    }
    gather(WeightTypes{}, op.weight, places, weights);
  }

  template <class W, bool Packed, class GradFactors>
  WS_DEVICE void solve(const Group<W, Packed>& group, GradFactors gradFactors, LossTerm<W> (&terms)[kGroup]) const {
    W weights[kGroup] = {1, 1, 1, 1};
    if (op.weight) readWeights(group, weights);
    // In a detector nearly every box weighs 0, and then nothing more is read.
    if (weights[0] == 0 && weights[1] == 0 && weights[2] == 0 && weights[3] == 0) return;
    const auto loadedX = group.load(op.x), loadedTarget = group.load(op.target);
    const auto factors = gradFactors();
    const auto x = group.widen(loadedX, op.x.dtype), target = group.widen(loadedTarget, op.target.dtype);
#pragma unroll
    for (int j = 0; j < kGroup; ++j)
      terms[j] = op.solveElement(group.at(j), x.values[j], target.values[j], weights[j], factors.values[j]);
  }
};

template <bool Squared>
struct UnreducedSigmoidSolver {
  SigmoidFocal op;
  Divider<int64_t> byClasses;

  template <class W, bool Packed, class GradFactors>
  WS_DEVICE void solve(const Group<W, Packed>& group, GradFactors gradFactors, LossTerm<W> (&terms)[kGroup]) const {
    const auto loaded = group.load(op.logits);
    const auto place = byClasses(group.first);
    int64_t row = place.quotient;
    int column = int(place.remainder), label = op.labelOf(row);
    W weight = op.rowWeight<W>(row, label);
    const auto factors = gradFactors();
    const auto x = group.widen(loaded, op.logits.dtype);
#pragma unroll
    for (int j = 0; j < kGroup; ++j, ++column) {
      if (j > 0 && column == int(op.classes) && j < group.count) {
        column = 0;
        label = op.labelOf(++row);
        weight = op.rowWeight<W>(row, label);
      }
      if (label >= 0) terms[j] = op.solveElement<Squared>(x.values[j], column == label, weight, factors.values[j]);
    }
  }
};

// Returns the group's loss times kSumScale.
template <class Solver, class W, bool Packed>
WS_DEVICE W solveGroup(const Solver& solver, const Group<W, Packed>& group, W gradFactor) {
  const LossOutputs& op = solver.op;
  typename Group<W, Packed>::Loaded upstream{};
  if (op.upstream) upstream = group.load(op.upstream);
  const auto gradFactors = [&] {
    typename Group<W, Packed>::Widened factors{{1, 1, 1, 1}};
    if (op.upstream) factors = group.widen(upstream, op.upstream.dtype);
#pragma unroll
    for (W& factor : factors.values) factor *= gradFactor;
    return factors;
  };
  LossTerm<W> terms[kGroup] = {};
  solver.solve(group, gradFactors, terms);

  W losses[kGroup], grads[kGroup], sum = 0;
#pragma unroll
  for (int j = 0; j < kGroup; ++j) {
    losses[j] = terms[j].loss;
    grads[j] = terms[j].slope;
    if (j < group.count) sum += kSumScale<W> * losses[j];
  }
  if (!op.reduced) group.store(Dense{op.loss.data, dtypeOf<W>()}, losses);
  if (op.grad) group.store(op.grad, grads);
  return sum;
}

// The elements from `begin` up to `end`.
template <class Solver, class W, bool Packed>
WS_DEVICE W solveRange(const Solver& solver, int64_t begin, int64_t end, W gradFactor) {
  W sum = 0;
#pragma unroll 1
  for (int64_t first = begin + (int64_t(blockIdx.x) * kBlock + threadIdx.x) * kGroup; first < end;
       first += int64_t(gridDim.x) * kBlock * kGroup) {
    const int count = Packed || end - first >= kGroup ? kGroup : int(end - first);
    sum += solveGroup(solver, Group<W, Packed>{first, count}, gradFactor);
  }
  return sum;
}

// The first `packedSize` elements are packed groups.
template <class Solver, class W>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(sizeof(W) == 8 ? 2 : 5, kBlock))
    solveElements(Solver solver, int64_t packedSize, int64_t size, GridTotal total) {
  awaitEarlierKernels();
  const LossOutputs& op = solver.op;
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  if constexpr (std::is_same_v<W, float>) sum = solveRange<Solver, W, true>(solver, 0, packedSize, gradFactor);
  sum += solveRange<Solver, W, false>(solver, packedSize, size, gradFactor);
  if (op.reduced) total.add(op, sum);
}

bool isPackable(Dense array) {
  return !array || (FloatPack<kGroup>::holds(array.dtype) && isAligned(array.data, kGroup * sizeOf(array.dtype)));
}

template <class Solver>
void launchElements(Stream& stream, const Solver& solver, int64_t size, bool inputsPackable) {
  const LossOutputs& op = solver.op;
  const bool packed = inputsPackable && isPackable(op.loss) && isPackable(op.grad) && isPackable(op.upstream);
  const GridTotal total(stream, cappedBlocks(stream, divideUp(size, kBlock * kGroup), kBlocksPerMultiprocessor));
  dispatch(WideFloats{}, op.loss.dtype, [&](auto tag) {
    launch(stream, solveElements<Solver, WS_TYPE(tag)>, {total.blocks}, solver, packed ? size - size % kGroup : 0, size,
           total);
  });
  if (op.reduced) total.finish(stream, op);
}

}  // namespace

void launchUnreduced(Stream& stream, const SigmoidFocal& op) {
  dispatchFlag(op.gamma.wide == 2, [&](auto squared) {
    const UnreducedSigmoidSolver<decltype(squared)::value> solver{op, Divider<int64_t>(op.classes)};
    launchElements(stream, solver, op.rows * op.classes, isPackable(op.logits));
  });
}

}  // namespace warpstep::cuda

namespace warpstep {

template <class Formula>
void PairLoss<Formula>::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const PairSolver<Formula> solver{*this, Divider<int64_t>(weightRun), Divider<int64_t>(weightCount)};
  launchElements(stream, solver, size, isPackable(x) && isPackable(target));
}

template void PairLoss<SmoothL1>::runOnCuda(cuda::Stream&) const;
template void PairLoss<SoftSigmoidFocal>::runOnCuda(cuda::Stream&) const;

}  // namespace warpstep
