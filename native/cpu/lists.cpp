#include "core/ops/lists.h"

#include <atomic>

#include "core/ops/copy.h"
#include "cpu/chunks.h"

namespace warpstep {

void CopyList::runOnCpu() const {
  cpu::forEachChunk(table, [&](const Chunk<ListEntry>& chunk) {
    if (skips(chunk.entry)) return;
    const auto line = [&](Dense start) { return Strided{start, false, false, 1, {chunk.length}, {1}}; };
    const auto [to, from] = ends(chunk);
    Copy{line(to), line(from)}.runOnCpu();
  });
}

void ZeroList::runOnCpu() const {
  cpu::forEachChunk(table, [](const Chunk<ListEntry>& chunk) {
    memset(chunk.entry.tensor.from(chunk.begin).data, 0, chunk.length * sizeOf(chunk.entry.tensor.dtype));
  });
}

void CheckFinite::runOnCpu() const {
  std::atomic<bool> found{false};
  cpu::forEachChunk(table, [&](const Chunk<ListEntry>& chunk) {
    if (!allFinite(chunk, 0, 1)) found = true;
  });
  if (found || clear) *flag.as<int32_t>() = found;
}

}  // namespace warpstep
