#include "core/ops/boxes.h"

#include <algorithm>
#include <vector>

#include "core/dispatch.h"
#include "core/parallel.h"

namespace warpstep {
namespace {

// Calls visit(anchor's index, anchor, the boxes that may overlap it) for each anchor.
template <class T, class Visit>
void forEachAnchor(const MatchAnchors& op, int64_t image, const Visit& visit) {
  constexpr int64_t kRun = 64;
  const T* anchors = op.anchors.as<T>();
  std::vector<int64_t> near;
  for (int64_t first = 0; first < op.anchorCount; first += kRun) {
    const int64_t end = std::min(first + kRun, op.anchorCount);
    Box<T> bounds = Box<T>::at(anchors, first);
    for (int64_t i = first + 1; i < end; ++i) bounds = bounds.joinedWith(Box<T>::at(anchors, i));
    near.clear();
    for (int64_t box = image * op.boxesPerImage; box < (image + 1) * op.boxesPerImage; ++box) {
      if (op.isNear(box, bounds)) near.push_back(box);
    }
    for (int64_t i = first; i < end; ++i) visit(i, Box<T>::at(anchors, i), near);
  }
}

template <class T>
void matchImage(const MatchAnchors& op, int64_t image) {
  const T* boxes = op.boxes.as<T>();
  T* best = op.bestIous.as<T>();
  for (int64_t box = 0; box < op.boxesPerImage; ++box) op.checkLabel(image, image * op.boxesPerImage + box);
  forEachAnchor<T>(op, image, [&](int64_t, const Box<T>& anchor, const auto& near) {
    for (const int64_t box : near) best[box] = std::max(best[box], anchor.iouWith(Box<T>::at(boxes, box)));
  });
  forEachAnchor<T>(op, image, [&](int64_t index, const Box<T>& anchor, const auto& near) {
    AnchorMatch<T> match;
    for (const int64_t box : near) match.see(box, anchor.iouWith(Box<T>::at(boxes, box)), best[box]);
    const int64_t place = image * op.anchorCount + index;
    T offsets[4] = {};
    op.labels.as<int32_t>()[place] = op.decide(anchor, match, offsets);
    std::copy_n(offsets, 4, op.targets.as<T>() + 4 * place);
  });
}

// Chunk by chunk: all threads check a chunk against what earlier chunks kept, and one then settles the chunk itself.
template <class T>
void suppress(const Nms& op) {
  constexpr int64_t kChunk = 512;
  std::vector<std::pair<int64_t, int64_t>> order(op.count);
  for (int64_t i = 0; i < op.count; ++i) order[i] = {-op.keyOf(i), i};
  std::sort(order.begin(), order.end());

  std::vector<Nms::Candidate<T>> kept;
  const auto survives = [&](int64_t rank, size_t firstRival) {
    const auto box = op.candidate<T>(order[rank].second);
    return std::none_of(kept.begin() + firstRival, kept.end(), [&](const auto& rival) { return op.clash(rival, box); });
  };
  for (int64_t first = 0; first < op.count; first += kChunk) {
    const int64_t size = std::min(kChunk, op.count - first), settled = kept.size();
    bool alive[kChunk];
    parallelFor(size, grainFor(settled), [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) alive[i] = survives(first + i, 0);
    });
    for (int64_t i = 0; i < size; ++i) {
      const int64_t index = order[first + i].second;
      const bool keep = alive[i] && survives(first + i, settled);
      op.kept.as<uint8_t>()[index] = keep;
      if (keep) kept.push_back(op.candidate<T>(index));
    }
  }
}

}  // namespace

void MatchAnchors::runOnCpu() const {
  dispatch(WideFloats{}, anchors.dtype, [&](auto tag) {
    parallelFor(images, grainFor(anchorCount * 16), [&](int64_t begin, int64_t end) {
      for (int64_t image = begin; image < end; ++image) matchImage<WS_TYPE(tag)>(*this, image);
    });
  });
}

void Nms::runOnCpu() const {
  dispatch(WideFloats{}, boxes.dtype, [&](auto tag) { suppress<WS_TYPE(tag)>(*this); });
}

}  // namespace warpstep
