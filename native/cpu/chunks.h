#pragma once

#include "core/parallel.h"
#include "math/table.h"

namespace warpstep::cpu {

constexpr int64_t kChunkGrain = kElementGrain / kChunkSize;

template <class Entry, class Visit>
void forEachChunk(const TableView<Entry>& table, const Visit& visit) {
  parallelFor(table.chunkCount, kChunkGrain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) visit(table.chunk(int32_t(index)));
  });
}

}  // namespace warpstep::cpu
