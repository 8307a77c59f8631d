// The sigmoid focal loss against labels, in any layout: one read of the logits and one write of the gradient.
//
// A block stages a tile of logits and its labels in shared memory, has a solver turn the logits into their gradient
// there, and stores that.
#include "cuda/kernel/total.cuh"
#include "cuda/losses/sigmoid/by_elements.cuh"
#include "cuda/losses/sigmoid/by_packs.cuh"
#include "cuda/losses/sigmoid/flat_tile.cuh"
#include "cuda/losses/sigmoid/loss_on_planes.h"

namespace warpstep::cuda::sigmoid {
namespace {

template <class Solver>
__global__ void __launch_bounds__(kThreads, Solver::kBlocksAtOnce)
    sigmoidFocal(SigmoidFocal op, typename Solver::Tile::Tiling tiling, SharedLayout layout, GridTotal total) {
  awaitEarlierKernels();
  using W = typename Solver::W;
  TileMover<typename Solver::Tile> mover;
  const W gradFactor = op.grad ? op.gradFactor<W>() : W(0);
  W sum = 0;
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < unsigned(tiling.tiles); index += gridDim.x) {
    const typename Solver::Tile tile(op, tiling, index);
    const char* given = op.labels.values.as<char>() + tile.firstRow * layout.labelBytes;
    uint4* const staged = sharedPacks() + layout.labels;
    mover.load(op, tile, staged, given, tile.rows * layout.labelBytes);
    const char* labels = reinterpret_cast<const char*>(staged) + reinterpret_cast<uintptr_t>(given) % kPackBytes;
    sum += Solver{{op, tile, layout, labels, gradFactor}}.solve();
    mover.finish(op, tile);
  }
  if (op.reduced) total.add(op, sum);
}

// The shared memory that a solver wants: the most for a tile, and of that what each row takes beside its label.
struct SharedBytes {
  int tile, note, weight = 0;
};

template <class Solver>
void launchTiles(Stream& stream, const SigmoidFocal& op, SharedBytes bytes) {
  const int labelBytes = sizeOf(op.labels.values.dtype);
  const typename Solver::Tile::Tiling tiling(stream, op, labelBytes + bytes.note + bytes.weight, bytes.tile);
  require(tiling.tiles <= INT32_MAX, "the tensor is too large for one launch");
  // ByPacks may read a label, and write a note, for rows past the last.
  const int rows = tiling.rows + (kRowsAtOnce - 1) * kThreads, notes = tiling.packs + stagedPacks(rows * labelBytes);
  const SharedLayout layout{tiling.packs, notes, notes + int(divideUp(rows * bytes.note, kPackBytes)), labelBytes};
  const int sharedBytes = layout.weights * kPackBytes + (tiling.rows + tiling.rows / kWarp) * bytes.weight;
  // A block that takes several tiles saves instructions, but scatters the stores.
  const bool boundByInstructions = op.reduced && (!op.grad || op.classes * sizeOf(op.logits.dtype) < kPackBytes);
  const GridTotal total(stream, cappedBlocks(stream, tiling.tiles, boundByInstructions ? 24 : 80));
  launch(stream, sigmoidFocal<Solver>, {total.blocks, kThreads, sharedBytes}, op, tiling, layout, total);
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
}

template <class T, bool Squared>
void launchFor(Stream& stream, const SigmoidFocal& op) {
  // Tuned on an H200. Large tiles cost fewer instructions, and small ones let more blocks overlap their stores. The
  // largest leaves room for rounding under the 48 KB that every GPU gives a block.
  constexpr int kSmallTile = 22 * 1024, kMediumTile = 30 * 1024, kLargeTile = 43 * 1024;
  if constexpr (sizeof(T) < 8) {
    if (op.reduced && !op.upstream) {
      const int note = op.grad ? sizeof(PositiveNote<T>) : 0;
      if (!op.isUnweighted() || !FlatTiling::suits(op)) {
        const int box = sizeof(T) == 2 ? kLargeTile : kMediumTile, weight = op.isUnweighted() ? 0 : sizeof(float);
        return launchTiles<ByPacks<BoxTile<T>, Squared, true>>(stream, op, {box, note, weight});
      }
      const int flat = !op.grad ? kLargeTile : sizeof(T) == 2 ? kMediumTile : kSmallTile;
      return launchTiles<ByPacks<FlatTile<T>, Squared, false>>(stream, op, {flat, note});
    }
  }
  launchTiles<ByElements<T, Squared>>(stream, op, {kSmallTile, sizeof(RowNote<Wide<T>>)});
}

}  // namespace
}  // namespace warpstep::cuda::sigmoid

void warpstep::SigmoidFocal::runOnCuda(cuda::Stream& stream) const {
  if (inner > 1 && cuda::sigmoid::launchLossOnPlanes(stream, *this)) return;
  dispatch(Floats{}, logits.dtype, [&](auto tag) {
    dispatchFlag(gamma.wide == 2, [&](auto squared) {
      cuda::sigmoid::launchFor<WS_TYPE(tag), decltype(squared)::value>(stream, *this);
    });
  });
}
