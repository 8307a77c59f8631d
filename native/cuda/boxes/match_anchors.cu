// A thread for each anchor of each image, and a warp for each run of 32 anchors. The warp tests 32 boxes at a time
// against the run's bounds, a box for each lane, and then goes through the few that pass together.
#include "core/ops/boxes.h"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {
namespace {

template <class T>
struct ThreadAnchor {
  int64_t image, index;
  // A thread past the end repeats the last anchor, so that warps stay whole.
  Box<T> box;

  WS_DEVICE ThreadAnchor(const MatchAnchors& op, unsigned blocksPerImage)
      : image(blockIdx.x / blocksPerImage),
        index(int64_t(blockIdx.x % blocksPerImage) * kBlock + threadIdx.x),
        box(Box<T>::at(op.anchors.as<T>(), std::min(index, op.anchorCount - 1))) {}

  // The whole warp calls visit(box's index, this anchor's IoU with it) for the same boxes, in order.
  template <class Visit>
  WS_DEVICE void forEachNearBox(const MatchAnchors& op, Visit visit) const {
    const Box<T> bounds = reduceLanes(box, kWarp, [](Box<T> a, Box<T> b) { return a.joinedWith(b); });
    const int64_t end = (image + 1) * op.boxesPerImage;
    for (int64_t first = image * op.boxesPerImage; first < end; first += kWarp) {
      const int64_t own = first + threadIdx.x % kWarp;
      for (unsigned near = __ballot_sync(kAllLanes, own < end && op.isNear(own, bounds)); near; near &= near - 1) {
        const int64_t other = first + __ffs(near) - 1;
        visit(other, box.iouWith(Box<T>::at(op.boxes.as<T>(), other)));
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kBlock) findBestIous(MatchAnchors op, unsigned blocksPerImage) {
  awaitEarlierKernels();
  // Floats that are not negative order as their bits do, and a maximum does not depend on the order of its atomics.
  using Bits = std::conditional_t<sizeof(T) == 4, unsigned, unsigned long long>;
  const ThreadAnchor<T> anchor(op, blocksPerImage);
  if (anchor.index < kBlock) {
    for (int64_t box = threadIdx.x; box < op.boxesPerImage; box += kBlock)
      op.checkLabel(anchor.image, anchor.image * op.boxesPerImage + box);
  }
  anchor.forEachNearBox(op, [&](int64_t box, T iou) {
    const Bits largest = bitCast<Bits>(reduceLanes(iou, kWarp, [](T a, T b) { return a > b ? a : b; }));
    if (threadIdx.x % kWarp == 0 && largest != 0) atomicMax(op.bestIous.as<Bits>() + box, largest);
  });
}

template <class T>
__global__ void __launch_bounds__(kBlock) labelAnchors(MatchAnchors op, unsigned blocksPerImage) {
  awaitEarlierKernels();
  const ThreadAnchor<T> anchor(op, blocksPerImage);
  AnchorMatch<T> match;
  anchor.forEachNearBox(op, [&](int64_t box, T iou) { match.see(box, iou, op.bestIous.as<T>()[box]); });
  if (anchor.index >= op.anchorCount) return;
  const int64_t place = anchor.image * op.anchorCount + anchor.index;
  T offsets[4] = {};
  op.labels.as<int32_t>()[place] = op.decide(anchor.box, match, offsets);
  Pack<T, 4>::of(offsets).template store<false>(op.targets.as<T>() + 4 * place);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::MatchAnchors::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const int64_t blocksPerImage = divideUp(anchorCount, kBlock);
  dispatch(WideFloats{}, anchors.dtype, [&](auto tag) {
    launch(stream, findBestIous<WS_TYPE(tag)>, {images * blocksPerImage}, *this, unsigned(blocksPerImage));
    launch(stream, labelAnchors<WS_TYPE(tag)>, {images * blocksPerImage}, *this, unsigned(blocksPerImage));
  });
}
