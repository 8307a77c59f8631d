#pragma once

#include "core/ops/op.h"
#include "math/boxes.h"

namespace warpstep {

// Two passes over an image's pairs of anchor and box: the first finds each box's best IoU, and the second labels the
// anchors. Neighbouring anchors lie close together, so both passes take them in runs, and skip the boxes that miss the
// bounds of a run.
struct MatchAnchors {
  int64_t anchorCount, images, boxesPerImage, classes;
  double positiveIou, negativeIou;
  Dense anchors, boxes, boxLabels;
  // [images, boxesPerImage], all zeros at the start.
  Dense bestIous;
  Dense labels, targets;
  FaultSink faults;

  // Here and below, `box` counts through all images.
  WS_INLINE int64_t labelOf(int64_t box) const { return Integers::load<int64_t>(boxLabels.data, boxLabels.dtype, box); }

  template <class T>
  WS_INLINE bool isNear(int64_t box, const Box<T>& bounds) const {
    const int64_t label = labelOf(box);
    return label >= 0 && label < classes && Box<T>::at(boxes.as<T>(), box).meets(bounds);
  }

  WS_INLINE void checkLabel(int64_t image, int64_t box) const {
    if (labelOf(box) >= classes) faults.raise(FaultKind::BoxLabel, image, labelOf(box), classes);
  }

  // Returns the anchor's label, and fills `offsets` if it is positive.
  template <class T>
  WS_INLINE int32_t decide(const Box<T>& anchor, const AnchorMatch<T>& match, T (&offsets)[4]) const {
    if (match.box < 0) return int32_t(classes);
    if (match.iou < T(positiveIou) && !match.isBestForABox) return match.iou < T(negativeIou) ? int32_t(classes) : -1;
    Box<T>::at(boxes.as<T>(), match.box).encode(anchor, offsets);
    return int32_t(labelOf(match.box));
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

// Greedy non-maximum suppression. Boxes are taken by falling score, and equal scores in order.
struct Nms {
  static constexpr int64_t kMaxBoxes = 1 << 20;

  int64_t count;
  double iou;
  Dense boxes, scores, labels, kept;

  template <class T>
  struct alignas(16) Candidate {
    Box<T> box;
    int64_t label, index;
  };

  WS_INLINE int64_t keyOf(int64_t index) const {
    return sortKeyOf(Floats::load<double>(scores.data, scores.dtype, index));
  }

  template <class T>
  WS_INLINE Candidate<T> candidate(int64_t index) const {
    return {Box<T>::at(boxes.as<T>(), index), labels ? Integers::load<int64_t>(labels.data, labels.dtype, index) : 0,
            index};
  }

  template <class T>
  WS_INLINE bool clash(const Candidate<T>& a, const Candidate<T>& b) const {
    return ((a.label == b.label) & a.box.meets(b.box)) && a.box.iouWith(b.box) > T(iou);
  }

  void runOnCpu() const;
  void runOnCuda(cuda::Stream& stream) const;
};

}  // namespace warpstep
