// The softmax loss for any targets and layout. A team of threads shares each row, and its members take the row's
// units in turn: 16-byte packs where classes are neighbours, and otherwise single classes. A member first asks for
// all its units to be brought into L2. The passes over the row, three for cross entropy and four for the focal loss,
// then read from cache.
#include "core/ops/soft_targets.h"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 512, kClassesPerThread = 32, kBlocksPerMultiprocessor = 32;

// Packs that are aligned in `row`, with a short one first and last where needed. No array that it reads is float64.
template <class T>
struct PackedClasses {
  static constexpr int kLength = kPackLength<T>;
  static constexpr int64_t stride = 1;
  Window<kLength, int> window;
  int units;

  WS_INLINE PackedClasses(const SoftmaxFocal& op, const T* row) : window(row, int(op.classes)), units(window.packs()) {}
  WS_DEVICE auto span(int unit) const { return window.span(unit); }

  WS_DEVICE static void load(Dense array, int64_t first, int count, float (&values)[kLength]) {
    withElementType(NarrowFloats{}, array.dtype, [&](auto zero) {
      // Floats beside 16-bit logits come in two halves.
      using Element = decltype(zero);
      constexpr int kPart = std::min(kLength, kPackLength<Element>);
#pragma unroll
      for (int at = 0; at < kLength; at += kPart) {
        const Element* from = array.as<Element>() + first + at;
        Pack<Element, kPart> part;
        if (count == kLength && isAligned(from, sizeof(part)))
          part = part.load(from);
        else
          part = part.template load<false>(from, min(count - at, kPart));
#pragma unroll
        for (int j = 0; j < kPart; ++j) values[at + j] = convert<float>(part[j]);
      }
    });
  }
  WS_DEVICE static void store(T* to, int count, const float (&values)[kLength]) {
    Pack<T>::of(values).template store<false>(to, count);
  }
};

WS_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

template <class T, class Units>
WS_DEVICE void prefetchRow(const SoftmaxFocal& op, const Team<kThreads>& team, int64_t row) {
  const int64_t start = op.startOf(row);
  const T* logits = op.logitsOf<T>(start, row);
  const int targetBytes = sizeOf(op.targets.dtype);
#pragma unroll 1
  for (int column = team.member * Units::kLength; column < int(op.classes); column += team.size * Units::kLength) {
    prefetch(logits + column * op.inner);
    if (op.targets) prefetch(op.targets.as<char>() + (start + column * op.inner) * targetBytes);
  }
}

template <class T, bool Focal, class Units>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    solveSoftTargets(SoftmaxFocal op, int teamShift, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  const Team<kThreads> team(teamShift, op.inner > 1);
  const int teams = kThreads >> teamShift;
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t first = int64_t(blockIdx.x) * teams; first < op.rows; first += int64_t(gridDim.x) * teams) {
    const int64_t row = first + team.index;
    if (row < op.rows) prefetchRow<T, Units>(op, team, row);
    const W loss = SoftTargetRow<T, W, Focal, Units, Team<kThreads>>(op, team, row, row < op.rows).solve(gradFactor);
    if (team.member == 0) sum += kSumScale<W> * loss;
  }
  if (op.reduced) total.add(op, sum);
}

template <class T, bool Focal>
auto kernelFor(const SoftmaxFocal& op) {
  if constexpr (sizeof(T) < 8) {
    // An operand that is left out has the dtype float32.
    const bool narrow = NarrowFloats::has(op.targets.dtype) && NarrowFloats::has(op.weights.values.dtype);
    if (narrow && !op.givenProbabilities && op.inner == 1 && op.classes >= kPackLength<T>)
      return solveSoftTargets<T, Focal, PackedClasses<T>>;
  }
  return solveSoftTargets<T, Focal, SingleClasses<T>>;
}

}  // namespace

void launchSoftTargets(Stream& stream, const SoftmaxFocal& op) {
  // Along planes, a team of a warp's size still leaves 16 neighbouring rows to make up each access.
  const int teamShift = shiftToSplit(op.classes, kClassesPerThread, op.inner > 1 ? kWarp : kThreads);
  const GridTotal total(stream,
                        cappedBlocks(stream, divideUp(op.rows, kThreads >> teamShift), kBlocksPerMultiprocessor));
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    const auto kernel = op.isCrossEntropy() ? kernelFor<WS_TYPE(tag), false>(op) : kernelFor<WS_TYPE(tag), true>(op);
    launch(stream, kernel, {total.blocks, kThreads}, op, teamShift, total);
  });
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
}

}  // namespace warpstep::cuda
