// Losses that compare each element of a prediction with the same element of a target.
//
// A warp takes a chunk at a time, in which each lane has a few groups of four neighbouring elements, a warp's groups
// apart. For aligned arrays of the usual dtypes a group is one access to each, and a lane asks for all its groups
// before it uses any. Other arrays, and what is left after the last whole chunk, are read element by element.
#include "core/ops/pair_loss.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/float_pack.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kGroup = 4, kGroupStep = kWarp * kGroup;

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

  WS_DEVICE static PackedGroup at(int64_t first, int64_t /*end*/) { return {first}; }

  WS_DEVICE auto loadPrediction(Dense array) const { return Pack<X, kGroup>::load(array.as<X>() + first); }
  WS_DEVICE auto loadTarget(Dense array) const { return Pack<Target, kGroup>::load(array.as<Target>() + first); }
  WS_DEVICE auto loadUpstream(Dense array) const { return FloatPack<kGroup>::load(array.data, array.dtype, first); }
  template <class T>
  WS_DEVICE static Values<W> widen(const Pack<T, kGroup>& pack, DType /*dtype*/) {
    Values<W> values;
    pack.widen(values.at);
    return values;
  }
  WS_DEVICE static Values<W> widen(const FloatPack<kGroup>& pack, DType dtype) {
    Values<W> values;
    pack.widen(dtype, values.at);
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

  WS_DEVICE static LooseGroup at(int64_t first, int64_t end) {
    return {first, end - first < kGroup ? int(end - first) : kGroup};
  }

  // Elements past the end repeat the first.
  WS_DEVICE int64_t index(int j) const { return j < count ? first + j : first; }

  WS_DEVICE Values<W> loadPrediction(Dense array) const {
    Values<W> values;
    gather(Floats{}, array, {index(0), index(1), index(2), index(3)}, values.at);
    return values;
  }
  WS_DEVICE Values<W> loadTarget(Dense array) const { return loadPrediction(array); }
  WS_DEVICE Values<W> loadUpstream(Dense array) const { return loadPrediction(array); }
  WS_DEVICE static Values<W> widen(const Values<W>& values, DType /*dtype*/) { return values; }
  WS_DEVICE Values<W> sampleFactors(const LossOutputs& op) const {
    Values<W> factors;
#pragma unroll
    for (int j = 0; j < kGroup; ++j) factors.at[j] = op.sampleFactor<W>(index(j));
    return factors;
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

// What a kernel is compiled for. Both plain kinds are reduced, and have no upstream tensor and the formula's usual
// settings. With weights, each group has one, and indices fit 32 bits.
enum class Kind { Plain, PlainWeighted, Any };

template <class Formula, Kind K>
struct PairSolver {
  static constexpr bool kPlain = K != Kind::Any, kWeighted = K != Kind::Plain;
  using Index = std::conditional_t<kPlain, int32_t, int64_t>;

  PairLoss<Formula> op;
  Divider<Index> byRun, byCount;

  // Solves `Groups` groups from `first` on, and returns their loss times kSumScale.
  template <bool MayHaveGrad, int Groups, class Group, class W>
  WS_DEVICE W solve(int64_t first, int64_t end, W gradFactor) const {
    Group groups[Groups];
    Values<W> weights[Groups];
#pragma unroll
    for (int i = 0; i < Groups; ++i) {
      groups[i] = Group::at(first + i * kGroupStep, end);
      weights[i] = {{1, 1, 1, 1}};
    }
    if (kWeighted && op.weight) loadWeights(first, weights);
    if (kWeighted && op.sampleNormalizers) {
#pragma unroll
      for (int i = 0; i < Groups; ++i) multiply(weights[i], groups[i].sampleFactors(op));
    }

    decltype(groups[0].loadPrediction({})) xs[Groups] = {};
    decltype(groups[0].loadTarget({})) targets[Groups] = {};
    decltype(groups[0].loadUpstream({})) upstreams[Groups] = {};
    bool counts = false;
#pragma unroll
    for (int i = 0; i < Groups; ++i) {
      // In a detector nearly every box weighs 0, and then nothing more is read.
      const W(&own)[kGroup] = weights[i].at;
      if (own[0] == 0 && own[1] == 0 && own[2] == 0 && own[3] == 0) continue;
      counts = true;
      xs[i] = groups[i].loadPrediction(op.x);
      targets[i] = groups[i].loadTarget(op.target);
    }
    if (!kPlain && op.upstream) {
#pragma unroll
      for (int i = 0; i < Groups; ++i) upstreams[i] = groups[i].loadUpstream(op.upstream);
    }

    W sum = 0;
#pragma unroll
    for (int i = 0; i < Groups; ++i) {
      Values<W> losses{}, grads{};
      if (counts) {
        const Values<W> x = Group::widen(xs[i], op.x.dtype), target = Group::widen(targets[i], op.target.dtype);
        Values<W> factors{{gradFactor, gradFactor, gradFactor, gradFactor}};
        if (!kPlain && op.upstream) multiply(factors, Group::widen(upstreams[i], op.upstream.dtype));
#pragma unroll
        for (int j = 0; j < kGroup; ++j) {
          const auto term = op.template solveElement<kPlain>(x.at[j], target.at[j], weights[i].at[j], factors.at[j]);
          losses.at[j] = term.loss;
          grads.at[j] = term.slope;
          if (j < groups[i].count) sum += kSumScale<W> * term.loss;
        }
      }
      if (!kPlain && !op.reduced) groups[i].storeLoss(op.loss, losses);
      if (MayHaveGrad && op.grad) groups[i].storeGrad(op.grad, grads);
    }
    return sum;
  }

 private:
  template <class W>
  WS_DEVICE static void multiply(Values<W>& values, const Values<W>& by) {
#pragma unroll
    for (int j = 0; j < kGroup; ++j) values.at[j] *= by.at[j];
  }

  template <class W, int Groups>
  WS_DEVICE void loadWeights(int64_t first, Values<W> (&weights)[Groups]) const {
    // Each group's first weight, and how many more elements have it.
    int64_t places[Groups], left[Groups];
#pragma unroll
    for (int i = 0; i < Groups; ++i) {
      const auto [run, intoRun] = byRun(Index(first) + i * kGroupStep);
      places[i] = !kPlain && run < op.weightCount ? run : byCount(run).remainder;
      left[i] = op.weightRun - intoRun;
    }
    if (kPlain || op.weightRun % kGroup == 0) {
      W shared[Groups];
      gather(WeightTypes{}, op.weight, places, shared);
#pragma unroll
      for (int i = 0; i < Groups; ++i) weights[i] = {{shared[i], shared[i], shared[i], shared[i]}};
    } else {
#pragma unroll
      for (int i = 0; i < Groups; ++i) {
        int64_t own[kGroup] = {places[i]};
#pragma unroll
        for (int j = 1; j < kGroup; ++j) {
          own[j] = own[j - 1];
          if (--left[i] > 0) continue;
          left[i] = op.weightRun;
          own[j] = own[j] + 1 < op.weightCount ? own[j] + 1 : 0;
        }
        gather(WeightTypes{}, op.weight, own, weights[i].at);
      }
    }
  }
};

// Solves the whole chunks from element `begin` on, or with loose groups every element, and moves `begin` past them.
template <bool MayHaveGrad, int Groups, class Group, class Solver, class W>
WS_DEVICE W solveChunks(const Solver& solver, int64_t& begin, W gradFactor) {
  constexpr int kChunk = Groups * kGroupStep;
  const int64_t size = solver.op.size, end = std::is_same_v<Group, LooseGroup<W>> ? size : size - size % kChunk;
  const int64_t warp = (int64_t(blockIdx.x) * kBlock + threadIdx.x) / kWarp;
  W sum = 0;
#pragma unroll 1
  for (int64_t first = begin + warp * kChunk + threadIdx.x % kWarp * kGroup; first < end;
       first += int64_t(gridDim.x) * (kBlock / kWarp * kChunk))
    sum += solver.template solve<MayHaveGrad, Groups, Group>(first, end, gradFactor);
  begin = end;
  return sum;
}

// Loads alone keep the bus busy only with more of them in flight.
constexpr int kGroupsWithStores = 2, kGroupsWithoutStores = 4;

template <class Solver, class Group>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(sizeof(typename Group::W) == 8 ? 2 : 4, kBlock))
    solvePairs(Solver solver, GridTotal total) {
  awaitEarlierKernels();
  using W = typename Group::W;
  const LossOutputs& op = solver.op;
  const W gradFactor = op.grad ? op.gradFactor<W>() : W(0);
  int64_t next = 0;
  W sum = 0;
  if constexpr (!std::is_same_v<Group, LooseGroup<W>>) {
    if (Solver::kPlain && !op.grad)
      sum = solveChunks<false, kGroupsWithoutStores, Group>(solver, next, gradFactor);
    else
      sum = solveChunks<true, kGroupsWithStores, Group>(solver, next, gradFactor);
  }
  sum += solveChunks<true, 1, LooseGroup<W>>(solver, next, gradFactor);
  if (op.reduced) total.add(op, sum);
}

bool isPackable(Dense array) {
  return !array || (NarrowFloats::has(array.dtype) && isAligned(array.data, kGroup * sizeOf(array.dtype)));
}

template <class Group, Kind K, class Formula>
void launchPairs(Stream& stream, const PairLoss<Formula>& op) {
  constexpr int kBlocksPerMultiprocessor = 24;  // tuned on an H200
  using Solver = PairSolver<Formula, K>;
  using Index = typename Solver::Index;
  const Solver solver{op, Divider<Index>(op.weightRun), Divider<Index>(op.weightCount)};
  const int groups = std::is_same_v<Group, LooseGroup<typename Group::W>> ? 1
                     : Solver::kPlain && !op.grad                         ? kGroupsWithoutStores
                                                                          : kGroupsWithStores;
  const GridTotal total(stream,
                        cappedBlocks(stream, divideUp(op.size, kBlock * groups * kGroup), kBlocksPerMultiprocessor));
  launch(stream, solvePairs<Solver, Group>, {total.blocks}, solver, total);
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
}

template <class Group, class Formula>
void launchPacked(Stream& stream, const PairLoss<Formula>& op) {
  const bool plain = op.reduced && !op.upstream && op.formula.isUsual();
  // Smooth L1 has time to spare for weights of 1, so it goes without these kernels, which keeps the addon small.
  if constexpr (!std::is_same_v<Formula, SmoothL1>) {
    if (plain && !op.weight && !op.sampleNormalizers) return launchPairs<Group, Kind::Plain>(stream, op);
  }
  if (plain && (!op.weight || op.weightRun % kGroup == 0) &&
      std::max({op.size, op.weightRun, op.weightCount}) <= INT32_MAX)
    return launchPairs<Group, Kind::PlainWeighted>(stream, op);
  launchPairs<Group, Kind::Any>(stream, op);
}

}  // namespace
}  // namespace warpstep::cuda

namespace warpstep {

template <class Formula>
void PairLoss<Formula>::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (loss.dtype == DType::Float64) return launchPairs<LooseGroup<double>, Kind::Any>(stream, *this);
  const bool groupsSplitSamples = samplesPerItem > 0 && llround(1 / samplesPerItem) % kGroup != 0;
  // Packed kernels are compiled for targets of the prediction's dtype, and of float32.
  const bool packed = !groupsSplitSamples && NarrowFloats::has(x.dtype) &&
                      (target.dtype == x.dtype || target.dtype == DType::Float32) && isPackable(x) &&
                      isPackable(target) && isPackable(loss) && isPackable(grad) && isPackable(upstream);
  if (!packed) return launchPairs<LooseGroup<float>, Kind::Any>(stream, *this);
  dispatch(NarrowFloats{}, x.dtype, [&](auto tag) {
    using X = WS_TYPE(tag);
    if (target.dtype == x.dtype)
      launchPacked<PackedGroup<X, X>>(stream, *this);
    else
      launchPacked<PackedGroup<X, float>>(stream, *this);
  });
}

template void PairLoss<SmoothL1>::runOnCuda(cuda::Stream&) const;
template void PairLoss<SoftSigmoidFocal>::runOnCuda(cuda::Stream&) const;

}  // namespace warpstep
