// The softmax loss for any targets and layout. A team of threads shares each row, a member taking every size-th class.
// It reads the row three times, the last two from cache: for its peak, for its loss, and for its gradient.
#include "core/ops/soft_targets.h"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 512, kBlocksPerMultiprocessor = 32;

template <class T>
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
    const W loss = SoftTargetRow<T, W, Team<kThreads>>(op, team, row, row < op.rows).solve(gradFactor);
    if (team.member == 0) sum += kSumScale<W> * loss;
  }
  if (op.reduced) total.add(op, sum);
}

}  // namespace

void launchSoftTargets(Stream& stream, const SoftmaxFocal& op) {
  // Along planes a team of a warp's size still leaves 16 neighbouring rows to make up each access.
  const int teamShift = op.inner > 1 ? shiftToSplit(op.classes, 32) : shiftToSplit(op.classes, 16, kThreads);
  const GridTotal total(stream,
                        cappedBlocks(stream, divideUp(op.rows, kThreads >> teamShift), kBlocksPerMultiprocessor));
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    launch(stream, solveSoftTargets<WS_TYPE(tag)>, {total.blocks, kThreads}, op, teamShift, total);
  });
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
}

}  // namespace warpstep::cuda
