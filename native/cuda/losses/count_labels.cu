// Threads stride over aligned packs of labels, with kLoadsAtOnce of them in flight. The few labels before and after
// the packs get a thread each.
#include "core/ops/focal.h"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/total.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kLoadsAtOnce = 4, kBlocksPerMultiprocessor = 8;

template <class Label>
constexpr int kLabelsPerPack = std::min(kPackLength<Label>, 4);

// Calls visit(label) for this thread's labels.
template <class Label, int Loads, class Visit>
WS_DEVICE void forEachLabel(const CountLabels& op, Visit visit) {
  constexpr int N = kLabelsPerPack<Label>;
  const Label* labels = op.labels.values.as<Label>();
  const int64_t thread = int64_t(blockIdx.x) * kBlock + threadIdx.x, step = int64_t(gridDim.x) * kBlock * N;
  const int64_t head = std::min<int64_t>(op.rows, (N - Window<N>(labels, 0).lead) % N);
  const int64_t end = op.rows - (op.rows - head) % N, single = thread < head ? thread : end + thread - head;
  if (single < op.rows) visit(labels[single]);
#pragma unroll 1
  for (int64_t first = head + thread * N; first < end; first += Loads * step) {
    Pack<Label, N> packs[Loads];
#pragma unroll
    for (int i = 0; i < Loads; ++i)
      packs[i] = Pack<Label, N>::load(labels + first + i * step, first + i * step < end ? N : 0);
#pragma unroll
    for (int i = 0; i < Loads * N; ++i) {
      if (first + i / N * step < end) visit(packs[i / N][i % N]);
    }
  }
}

template <class Label>
__global__ void __launch_bounds__(kBlock) countLabels(CountLabels op, GridTotal total) {
  awaitEarlierKernels();
  // Without weights, counting needs no float64 arithmetic.
  unsigned count = 0;
  double sum = 0;
  if (!op.weights.values) {
    forEachLabel<Label, kLoadsAtOnce>(op, [&](int64_t label) { count += op.labels.counts(label); });
  } else {
    forEachLabel<Label, 1>(op, [&](int64_t label) {
      if (op.labels.counts(label)) sum += op.weights.of<double>(label);
    });
  }
  total.add(op, sum + double(count));
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::CountLabels::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  dispatch(Integers{}, labels.values.dtype, [&](auto tag) {
    using Label = WS_TYPE(tag);
    const int labelsPerBlock = kBlock * kLabelsPerPack<Label> * (weights.values ? 1 : kLoadsAtOnce);
    const GridTotal total(stream, cappedBlocks(stream, divideUp(rows, labelsPerBlock), kBlocksPerMultiprocessor));
    launch(stream, countLabels<Label>, {total.blocks}, *this, total);
    total.finish(stream, *this);
  });
}
