// The softmax loss for any targets, dtypes and layout. A team of threads shares each row, and its members take the
// classes in turn. A member first asks for all its classes to be brought into L2. The passes over the row, three for
// cross entropy and four for the focal loss, then read from cache.
#include "core/ops/soft_targets.h"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/row_pieces.cuh"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 512, kClassesPerThread = 32, kBlocksPerMultiprocessor = 32;

template <class T, SoftLoss Loss>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 1 : 2)
    solveSoftTargets(SoftmaxFocal op, int teamShift, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  const Team<kThreads> team(teamShift, op.inner > 1);
  const int teams = kThreads >> teamShift;
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t first = int64_t(blockIdx.x) * teams; first < op.rows; first += int64_t(gridDim.x) * teams) {
    const int64_t row = std::min(first + team.index, op.rows - 1);
    SingleClasses<T, W, Team<kThreads>> classes(op, team, row, first + team.index < op.rows);
#pragma unroll 1
    for (int column = team.member; column < classes.count; column += team.size) {
      prefetchToL2(classes.logits + column * op.inner);
      if (op.targets) prefetchToL2(classes.targets.from(column * op.inner).data);
    }
    sum += kSumScale<W> * SoftTargetRow<T, W, Loss, decltype(classes)>(op, classes).solve(row, gradFactor);
  }
  if (op.reduced) total.add(op, sum);
}

}  // namespace

void launchSoftTargets(Stream& stream, const SoftmaxFocal& op) {
  if (launchOnSoftTiles(stream, op) || launchOnSoftRows(stream, op)) return;
  // Along planes, a team of a warp's size still leaves 16 neighbouring rows to make up each access.
  const int teamShift = shiftToSplit(op.classes, kClassesPerThread, op.inner > 1 ? kWarp : kThreads);
  const GridTotal total(stream,
                        cappedBlocks(stream, divideUp(op.rows, kThreads >> teamShift), kBlocksPerMultiprocessor));
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    // Narrow logits seldom come here, so they share the general form, which keeps the addon small.
    constexpr SoftLoss kForCrossEntropy = sizeof(T) == 8 ? SoftLoss::CrossEntropy : SoftLoss::Focal;
    const auto kernel =
        op.isCrossEntropy() ? solveSoftTargets<T, kForCrossEntropy> : solveSoftTargets<T, SoftLoss::Focal>;
    launch(stream, kernel, {total.blocks, kThreads}, op, teamShift, total);
  });
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
}

}  // namespace warpstep::cuda
