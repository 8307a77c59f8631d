#pragma once

#include <deque>
#include <map>

#include "core/resource.h"

namespace warpstep {

// The memory of the tensors that one capture makes. What is freed in the capture serves later tensors of any size, in
// stream order. Addresses are reserved in long ranges and get pages only as they are reached, so free neighbours always
// join. The graph keeps every page; the arena itself lasts only as long as the capture.
class CaptureArena : public std::enable_shared_from_this<CaptureArena> {
 public:
  explicit CaptureArena(Graph& graph) : graph_(graph) {}

  // Null when there is no room. No earlier tensor has had `untouched` memory, so a replay leaves it alone until this
  // point.
  std::shared_ptr<Buffer> allocate(Stream& stream, size_t bytes, bool untouched);

 private:
  class CapturedBuffer;
  class Pages;
  // Each stream's last use of some memory, in the order of the streams' ids.
  using Uses = std::vector<StreamPosition>;
  struct Hole {
    size_t size;
    Uses uses;
  };
  struct Heap {
    std::shared_ptr<void> addresses;
    size_t capacity;
    // Tensors have been up to `top`, and there are pages up to `mapped`.
    size_t top = 0, mapped = 0;
    std::map<size_t, Hole> holes{};
    std::vector<std::shared_ptr<Pages>> pages{};

    char* at(size_t offset) const { return static_cast<char*>(addresses.get()) + offset; }
    template <class Visit>
    void forEachGap(const Stream& stream, const Visit& visit) const;
    void take(size_t offset, size_t size);
    void giveBack(size_t offset, size_t size, Uses uses);
  };
  struct Place {
    Heap* heap = nullptr;
    size_t offset = 0;
  };

  static Place bestFit(std::deque<Heap>& heaps, const Stream& stream, size_t size);
  Place extend(std::deque<Heap>& heaps, const Stream& stream, size_t size, bool untouched);
  bool mapUpTo(Heap& heap, size_t end);

  Graph& graph_;
  // Small tensors are kept apart, or each would spoil a hole that a large one is about to need.
  std::deque<Heap> large_, small_;
  size_t largestSize_ = 0, mappedBytes_ = 0;
  bool tookIdleMemory_ = false;
};

}  // namespace warpstep
