// The sigmoid focal loss on rows so short that a pack would span several. In row_tiles.cuh's frame, a lane takes a
// whole row, two columns at a time.
#include "cuda/losses/row_tiles.cuh"

namespace warpstep::cuda {
namespace {

template <class T, bool Squared>
struct SigmoidSolver {
  using Op = SigmoidFocal;
  using Element = T;
  using W = Wide<T>;
  static constexpr int kBlocksAtOnce = sizeof(T) == 8 ? 4 : 10;
  static constexpr bool kOneLane = true, kLightArithmetic = false;

  template <bool Plain>
  WS_DEVICE static W solve(const Op& op, const StagedRow<T>& row, W gradFactor) {
    const int classes = int(op.classes);
    const int64_t first = row.index * classes;
    W* losses = Plain || op.reduced ? nullptr : op.loss.as<W>() + first;
    if (row.label < 0) {
#pragma unroll 1
      for (int column = 0; row.exists && column < classes; ++column) {
        row.x[column] = T{};
        if (losses) losses[column] = 0;
      }
      return 0;
    }
    const W weight = Plain ? W(1) : op.rowWeight<W>(row.index, row.label);
    W sum = 0;
    const auto solveColumn = [&](int column) {
      const W factor = Plain ? gradFactor : gradFactor * op.upstreamAt<W>(first + column);
      const auto [loss, grad] =
          op.solveElement<Squared>(convert<W>(row.x[column]), column == row.label, weight, factor);
      row.x[column] = convert<T>(grad);
      if (losses) losses[column] = loss;
      sum += kSumScale<W> * loss;
    };
    if (classes % 2) solveColumn(0);
#pragma unroll 1
    for (int column = classes % 2; column < classes; column += 2) {
      solveColumn(column);
      solveColumn(column + 1);
    }
    return sum;
  }
};

}  // namespace

bool launchOnShortRows(Stream& stream, const SigmoidFocal& op) {
  const int packLength = kPackBytes / sizeOf(op.logits.dtype);
  // From a pack on, either kernel works; this one is faster only while most packs would span two rows.
  const bool suits = op.classes < packLength || (op.classes > packLength && op.classes < 2 * packLength && op.reduced);
  if (!suits) return false;
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    dispatchFlag(op.gamma.wide == 2, [&](auto squared) {
      launchRowTiles<SigmoidSolver<WS_TYPE(tag), decltype(squared)::value>>(stream, op, 0, true);
    });
  });
  return true;
}

}  // namespace warpstep::cuda
