// Many tensors as one launch: each is cut into chunks, and a table on the device says whose each chunk is.
#pragma once

#include "math/operand.h"

namespace warpstep {

constexpr int kChunkSize = 2048;

template <class Entry>
struct Chunk {
  Entry entry;
  int32_t entryIndex;
  int64_t begin;
  int32_t length;
};

// Entry has `size` and `firstChunk`.
template <class Entry>
struct TableView {
  const Entry* entries;
  const int32_t* owners;
  int32_t entryCount, chunkCount;

  WS_INLINE Chunk<Entry> chunk(int32_t index) const {
    const int32_t owner = owners[index];
    const Entry entry = entries[owner];
    const int64_t begin = int64_t(index - entry.firstChunk) * kChunkSize, left = entry.size - begin;
    return {entry, owner, begin, int32_t(left < kChunkSize ? left : kChunkSize)};
  }
};

}  // namespace warpstep
