#include "core/block_cache.h"

#include <algorithm>
#include <map>

#include "core/device.h"
#include "math/portable.h"

namespace warpstep {
namespace {

// Blocks of one size cannot serve another, so a cache needs more than the most that was ever in use at once. A ResNet
// step needs a fifth more; the cache may have half as much again, and this much.
constexpr size_t kSpareBytes = 64 << 20;
constexpr size_t kMostBins = 4096;

size_t blockSize(size_t bytes) { return roundUp(std::max<size_t>(bytes, 1), 16); }

// Shrinking sorts the bins, so it goes further than it must, to happen less often.
size_t wellBelow(size_t bytes) { return bytes - std::min(bytes, kSpareBytes / 2); }

}  // namespace

class BlockCache::CachedBuffer final : public Buffer {
 public:
  CachedBuffer(BlockCache& cache, Stream& home, void* data, size_t bytes)
      : Buffer(home.device(), data, bytes), cache_(cache), home_(share(home)), allocatedAt_(home.position()) {}

  ~CachedBuffer() override {
    const Block block{data(), blockSize(bytes())};
    cache_.busyBytes_ -= block.size;
    ignoringErrors([&] {
      if (Stream* heir = findHeir()) return cache_.put(*heir, block);
      std::vector<Stream*> streams = userStreams();
      if (std::find(streams.begin(), streams.end(), home_.get()) == streams.end()) streams.push_back(home_.get());
      device().freeBlocks({block}, streams);
    });
  }

 private:
  // Until `home` reaches the allocation, the memory may still belong to an earlier tensor.
  void beforeFirstUse(Stream& stream) override { stream.waitUntilAfter(*home_, allocatedAt_); }

  // A stream that is already ordered after every use, and so can reuse the block at once.
  Stream* findHeir() const {
    const auto isLast = [&](const Stream& stream) {
      const auto isBefore = [&](const User& user) { return stream.isAfter(user.lastUse()); };
      return !stream.isClosed() && std::all_of(users_.begin(), users_.end(), isBefore);
    };
    if (isLast(*home_)) return home_.get();
    for (const User& user : users_) {
      if (isLast(*user.stream)) return user.stream.get();
    }
    return nullptr;
  }

  BlockCache& cache_;
  const std::shared_ptr<Stream> home_;
  const StreamPosition allocatedAt_;
};

std::shared_ptr<Buffer> BlockCache::allocate(Stream& stream, size_t bytes) {
  const size_t size = blockSize(bytes);
  void* data = take(stream, size);
  if (!data) data = takeNew(stream, size);
  if (!data) return nullptr;
  busyBytes_ += size;
  mostBusyBytes_ = std::max(mostBusyBytes_, busyBytes_);
  return std::make_shared<CachedBuffer>(*this, stream, data, bytes);
}

void* BlockCache::take(Stream& stream, size_t size) {
  const auto found = bins_.find({&stream, size});
  if (found == bins_.end() || found->second.blocks.empty()) return nullptr;
  Bin& bin = found->second;
  void* data = bin.blocks.back();
  bin.blocks.pop_back();
  bin.lastUsed = ++clock_;
  idleBytes_ -= size;
  return data;
}

void* BlockCache::takeNew(Stream& stream, size_t size) {
  const size_t busy = busyBytes_ + size, most = std::max(mostBusyBytes_, busy);
  const size_t allowed = most + most / 2 + kSpareBytes - busy;
  if (idleBytes_ > allowed) shrinkTo(wellBelow(allowed));
  if (void* data = device_.newBlock(stream, size, false)) return data;
  device_.returnIdleMemory();
  return device_.newBlock(stream, size, true);
}

void BlockCache::put(Stream& stream, Block block) {
  const size_t limit = device_.limits().idleBytes;
  if (block.size > limit) return device_.freeBlocks({block}, {&stream});
  if (bins_.size() > kMostBins) shrinkTo(0);
  if (idleBytes_ + block.size > limit) shrinkTo(wellBelow(limit - block.size));
  Bin& bin = bins_[{&stream, block.size}];
  bin.blocks.push_back(block.data);
  bin.lastUsed = ++clock_;
  idleBytes_ += block.size;
}

void BlockCache::shrinkTo(size_t bytes) {
  std::map<uint64_t, Key> byAge;
  for (const auto& [key, bin] : bins_) byAge.emplace(bin.lastUsed, key);
  std::vector<Key> keys;
  for (const auto& [age, key] : byAge) keys.push_back(key);
  freeBins(keys, bytes);
}

void BlockCache::rest() {
  if (idleBytes_ > kSpareBytes) shrinkTo(kSpareBytes);
  mostBusyBytes_ = busyBytes_;
}

void BlockCache::forget(Stream& stream) {
  std::vector<Key> keys;
  for (const auto& [key, bin] : bins_) {
    if (key.first == &stream) keys.push_back(key);
  }
  freeBins(keys, 0);
}

void BlockCache::freeBins(const std::vector<Key>& keys, size_t bytesToKeep) {
  std::map<Stream*, std::vector<Block>> unwanted;
  for (const Key& key : keys) {
    const auto [stream, size] = key;
    auto& blocks = bins_[key].blocks;
    for (; !blocks.empty() && idleBytes_ > bytesToKeep; blocks.pop_back(), idleBytes_ -= size)
      unwanted[stream].push_back({blocks.back(), size});
    if (blocks.empty()) bins_.erase(key);
  }
  for (auto& [stream, blocks] : unwanted) device_.freeBlocks(std::move(blocks), {stream});
}

}  // namespace warpstep
