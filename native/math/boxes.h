// Axis-aligned boxes, in float or double.
#pragma once

#include "math/portable.h"

namespace warpstep {

// A product that is rounded before anything is added to it. Anchors tie when their IoUs are equal to the bit, so an
// IoU must not depend on where the compiler fuses a multiply and an add.
template <class T>
WS_INLINE T unfusedProduct(T a, T b) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(T) == 4)
    return __fmul_rn(a, b);
  else
    return __dmul_rn(a, b);
#else
  volatile T product = a * b;
  return product;
#endif
}

template <class T>
struct Box {
  T x1, y1, x2, y2;

  WS_INLINE static Box at(const T* boxes, int64_t index) {
    const T* corners = boxes + 4 * index;
    return {corners[0], corners[1], corners[2], corners[3]};
  }

  WS_INLINE T width() const { return x2 - x1; }
  WS_INLINE T height() const { return y2 - y1; }
  WS_INLINE T area() const { return unfusedProduct(width(), height()); }

  // False only if the IoU is 0, and much cheaper. A box with a NaN meets nothing.
  WS_INLINE bool meets(const Box& other) const {
    return (x1 < other.x2) & (other.x1 < x2) & (y1 < other.y2) & (other.y1 < y2);
  }

  // The smallest box around both. NaNs are left out.
  WS_INLINE Box joinedWith(const Box& other) const {
    return {fmin(x1, other.x1), fmin(y1, other.y1), fmax(x2, other.x2), fmax(y2, other.y2)};
  }

  // Intersection over union. It is 0 for a box that has no area, is inside out or is not finite.
  WS_INLINE T iouWith(const Box& other) const {
    if (!meets(other)) return 0;
    const Box shared{x1 > other.x1 ? x1 : other.x1, y1 > other.y1 ? y1 : other.y1, x2 < other.x2 ? x2 : other.x2,
                     y2 < other.y2 ? y2 : other.y2};
    if (!(shared.width() > 0 && shared.height() > 0)) return 0;
    const T intersection = shared.area();
    return finiteOr(intersection / (area() + other.area() - intersection));
  }

  // R-CNN's encoding: the shift of the centre in anchor sizes, and the logs of the ratios of the sizes.
  WS_INLINE void encode(const Box& anchor, T (&offsets)[4]) const {
    offsets[0] = (x1 + width() / 2 - (anchor.x1 + anchor.width() / 2)) / anchor.width();
    offsets[1] = (y1 + height() / 2 - (anchor.y1 + anchor.height() / 2)) / anchor.height();
    offsets[2] = log(width() / anchor.width());
    offsets[3] = log(height() / anchor.height());
  }
};

// What an anchor has seen of an image's boxes, which it must be shown in order.
template <class T>
struct AnchorMatch {
  T iou = 0;
  // The first of the boxes that it overlaps most.
  int64_t box = -1;
  // Whether there is a box that no other anchor overlaps more.
  bool isBestForABox = false;

  WS_INLINE void see(int64_t index, T overlap, T bestOverlapOfBox) {
    if (overlap > iou) iou = overlap, box = index;
    isBestForABox |= overlap > 0 && overlap == bestOverlapOfBox;
  }
};

// An integer that orders as the score does, with NaN above all as in PyTorch's sort. Adding 1 cannot overflow it.
WS_INLINE int64_t sortKeyOf(double score) {
  if (score != score) return INT64_MAX - 1;
  const int64_t magnitude = bitCast<int64_t>(score) & INT64_MAX;
  return score < 0 ? -magnitude : magnitude;
}

}  // namespace warpstep
