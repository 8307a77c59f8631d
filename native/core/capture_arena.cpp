#include "core/capture_arena.h"

#include <algorithm>

#include "core/device.h"
#include "core/graph.h"
#include "math/portable.h"

namespace warpstep {
namespace {

// A large tensor is aligned as CUDA's pool would do it.
constexpr size_t kLargeAlignment = 512, kSmallAlignment = 256;
// A tensor is small if the largest so far is this many times its size, and always up to this many bytes.
constexpr size_t kSmallRatio = 64, kAlwaysSmallBytes = 1024;
// Addresses cost no memory, but a process has only 128 TiB of them for all its graphs.
constexpr size_t kShortestRange = size_t(16) << 30, kRangeGrowth = 8;
// From this size on, a capture takes over the memory that called work has left idle.
constexpr size_t kLargeCapture = 32 << 20;

}  // namespace

// Pages that were mapped together. They go when the graph, and every tensor that lies in them, has gone.
class CaptureArena::Pages final : public Resource {
 public:
  const size_t begin, end;

  Pages(Device& device, size_t begin, size_t end, std::shared_ptr<void> addresses, std::shared_ptr<void> mapping)
      : begin(begin), end(end), device_(device), memory_(std::make_shared<Memory>(Memory{addresses, mapping})) {
    device_.mappedBytes_ += end - begin;
  }

  ~Pages() override {
    device_.mappedBytes_ -= end - begin;
    device_.stats_.allocatedBytes -= countedBytes_;
    ignoringErrors([&] { device_.freeAfter(userStreams(), std::move(memory_), end - begin); });
  }

  void countUpTo(size_t top) {
    const size_t bytes = std::min(top, end) - begin;
    device_.countAllocation(bytes - countedBytes_);
    countedBytes_ = bytes;
  }

 private:
  // Members are destroyed last first, so the pages go before their addresses.
  struct Memory {
    std::shared_ptr<void> addresses, mapping;
  };

  Device& device_;
  std::shared_ptr<void> memory_;
  size_t countedBytes_ = 0;
};

class CaptureArena::CapturedBuffer final : public Buffer {
 public:
  CapturedBuffer(CaptureArena& arena, Stream& home, Place place, size_t size, size_t bytes, bool reused)
      : Buffer(home.device(), place.heap->at(place.offset), bytes),
        arena_(arena.weak_from_this()),
        home_(share(home)),
        allocatedAt_(home.position()),
        place_(place),
        size_(size),
        reused_(reused),
        uses_{allocatedAt_} {}

  ~CapturedBuffer() override {
    if (!arena_.expired() && users_.empty())
      ignoringErrors([&] { place_.heap->giveBack(place_.offset, size_, std::move(uses_)); });
  }

 private:
  void beforeFirstUse(Stream&) override {
    require(arena_.expired() || !reused_, "a replay would overwrite what is put in this memory outside its capture");
  }

  bool useInCapture(Stream& stream, uint64_t epoch) override {
    if (stream.capturing() != home_->capturing()) return false;
    stream.waitUntilAfter(*home_, allocatedAt_);
    const uint64_t id = stream.position().streamId;
    auto use = std::find_if(uses_.begin(), uses_.end(), [&](StreamPosition use) { return use.streamId >= id; });
    if (use == uses_.end() || use->streamId != id) use = uses_.insert(use, {id, epoch});
    use->epoch = std::max(use->epoch, epoch);
    return true;
  }

  const std::weak_ptr<CaptureArena> arena_;
  const std::shared_ptr<Stream> home_;
  const StreamPosition allocatedAt_;
  const Place place_;
  const size_t size_;
  const bool reused_;
  Uses uses_;
};

// Calls visit(begin, end) for each longest run of holes that `stream` may write now.
template <class Visit>
void CaptureArena::Heap::forEachGap(const Stream& stream, const Visit& visit) const {
  const auto isPast = [&](StreamPosition use) { return stream.isAfter(use); };
  size_t begin = 0, end = 0;
  for (const auto& [offset, hole] : holes) {
    if (!std::all_of(hole.uses.begin(), hole.uses.end(), isPast)) continue;
    if (offset != end) {
      if (end > begin) visit(begin, end);
      begin = offset;
    }
    end = offset + hole.size;
  }
  if (end > begin) visit(begin, end);
}

// `offset` is the start of a gap, or the top.
void CaptureArena::Heap::take(size_t offset, size_t size) {
  const size_t end = offset + size;
  for (auto hole = holes.lower_bound(offset); hole != holes.end() && hole->first < end; hole = holes.erase(hole)) {
    const size_t holeEnd = hole->first + hole->second.size;
    if (holeEnd > end) holes.emplace(end, Hole{holeEnd - end, std::move(hole->second.uses)});
  }
  top = std::max(top, end);
}

// Holes that different streams used stay apart, or one stream's late use would keep the other from both.
void CaptureArena::Heap::giveBack(size_t offset, size_t size, Uses uses) {
  const auto joinWithNext = [&](auto first) {
    const auto second = std::next(first);
    if (second == holes.end() || first->first + first->second.size != second->first) return;
    Uses &kept = first->second.uses, &added = second->second.uses;
    const auto sameStream = [](StreamPosition a, StreamPosition b) { return a.streamId == b.streamId; };
    if (!std::equal(kept.begin(), kept.end(), added.begin(), added.end(), sameStream)) return;
    for (size_t i = 0; i < kept.size(); ++i) kept[i].epoch = std::max(kept[i].epoch, added[i].epoch);
    first->second.size += second->second.size;
    holes.erase(second);
  };
  const auto hole = holes.emplace(offset, Hole{size, std::move(uses)}).first;
  joinWithNext(hole);
  if (hole != holes.begin()) joinWithNext(std::prev(hole));
}

CaptureArena::Place CaptureArena::bestFit(std::deque<Heap>& heaps, const Stream& stream, size_t size) {
  Place best;
  size_t bestSize = SIZE_MAX;
  for (Heap& heap : heaps) {
    heap.forEachGap(stream, [&](size_t begin, size_t end) {
      // The gap at the top can grow to any size, so it is spent last.
      const size_t gap = end == heap.top ? SIZE_MAX - 1 : end - begin;
      if (end - begin < size || gap >= bestSize) return;
      best = {&heap, begin};
      bestSize = gap;
    });
  }
  return best;
}

CaptureArena::Place CaptureArena::extend(std::deque<Heap>& heaps, const Stream& stream, size_t size, bool untouched) {
  Place place;
  if (!heaps.empty()) {
    place = {&heaps.back(), heaps.back().top};
    place.heap->forEachGap(stream, [&](size_t begin, size_t end) {
      if (end == place.heap->top && !untouched) place.offset = begin;
    });
  }
  if (!place.heap || place.offset + size > place.heap->capacity) {
    const size_t least = roundUp(size, kPageBytes);
    size_t capacity = std::max(kShortestRange, kRangeGrowth * (mappedBytes_ + least));
    auto addresses = graph_.device().reserveAddresses(capacity);
    // The process may have a limit on its address space.
    if (!addresses) addresses = graph_.device().reserveAddresses(capacity = least);
    if (!addresses) return {};
    place = {&heaps.emplace_back(Heap{std::move(addresses), capacity}), 0};
  }
  return mapUpTo(*place.heap, place.offset + size) ? place : Place{};
}

bool CaptureArena::mapUpTo(Heap& heap, size_t end) {
  if (end <= heap.mapped) return true;
  Device& device = graph_.device();
  const size_t bytes = roundUp(end, kPageBytes) - heap.mapped;
  if (!tookIdleMemory_ && mappedBytes_ + bytes >= kLargeCapture) {
    tookIdleMemory_ = true;
    if (device.reservedBytes() >= device.bytesInUse() + kLargeCapture) device.returnIdleMemory();
  }
  auto mapping = device.mapPages(heap.at(heap.mapped), bytes, false);
  if (!mapping) {
    device.returnIdleMemory();
    mapping = device.mapPages(heap.at(heap.mapped), bytes, true);
  }
  if (!mapping) return false;
  heap.pages.push_back(std::make_shared<Pages>(device, heap.mapped, heap.mapped + bytes, heap.addresses, mapping));
  graph_.retain(*heap.pages.back());
  heap.mapped += bytes;
  mappedBytes_ += bytes;
  return true;
}

std::shared_ptr<Buffer> CaptureArena::allocate(Stream& stream, size_t bytes, bool untouched) {
  const bool isSmall = bytes <= std::max(kAlwaysSmallBytes, largestSize_ / kSmallRatio);
  const size_t size = roundUp(std::max<size_t>(bytes, 1), isSmall ? kSmallAlignment : kLargeAlignment);
  auto& heaps = isSmall ? small_ : large_;
  Place place = untouched ? Place{} : bestFit(heaps, stream, size);
  if (!place.heap) place = extend(heaps, stream, size, untouched);
  if (!place.heap) return nullptr;
  largestSize_ = std::max(largestSize_, size);

  Heap& heap = *place.heap;
  const bool reused = place.offset < heap.top;
  heap.take(place.offset, size);
  const auto buffer = std::make_shared<CapturedBuffer>(*this, stream, place, size, bytes, reused);
  for (const auto& pages : heap.pages) {
    if (pages->end <= place.offset || pages->begin >= place.offset + size) continue;
    pages->countUpTo(heap.top);
    buffer->addMember(*pages);
  }
  return buffer;
}

}  // namespace warpstep
