// The loop nest that walks several equally shaped views together.
#pragma once

#include <algorithm>
#include <array>

#include "core/parallel.h"
#include "math/operand.h"

namespace warpstep {

// Dimension 0 is the innermost. Dimensions are in the memory order of view 0, with those of extent 1 dropped and
// neighbours merged wherever every view allows it. There is always at least one.
template <int Views>
struct Layout {
  int rank = 0;
  int64_t size = 1;
  int64_t shape[kMaxRank] = {};
  int64_t strides[Views][kMaxRank] = {};

  explicit Layout(const std::array<const Strided*, Views>& views) {
    const Strided& lead = *views[0];
    int order[kMaxRank], count = 0;
    for (int dim = lead.rank - 1; dim >= 0; --dim) {
      size *= lead.shape[dim];
      if (lead.shape[dim] == 1) continue;
      int place = count++;
      for (; place > 0 && lead.strides[order[place - 1]] > lead.strides[dim]; --place) order[place] = order[place - 1];
      order[place] = dim;
    }
    for (int i = 0; i < count; ++i) {
      const int dim = order[i];
      bool merges = rank > 0;
      for (int v = 0; merges && v < Views; ++v)
        merges = views[v]->strides[dim] == strides[v][rank - 1] * shape[rank - 1];
      if (merges) {
        shape[rank - 1] *= lead.shape[dim];
        continue;
      }
      for (int v = 0; v < Views; ++v) strides[v][rank] = views[v]->strides[dim];
      shape[rank++] = lead.shape[dim];
    }
    if (rank > 0) return;
    shape[rank++] = 1;
    for (auto& stride : strides) stride[0] = 1;
  }

  // Calls run(offsets, length) in parallel, for runs along dimension 0 that together cover every element.
  template <class Run>
  void forEachRun(const Run& run) const {
    parallelFor(size, kElementGrain, [&](int64_t begin, int64_t end) {
      while (begin < end) {
        std::array<int64_t, Views> offsets{};
        int64_t rest = begin;
        for (int dim = 0; dim < rank; rest /= shape[dim++]) {
          for (int v = 0; v < Views; ++v) offsets[v] += rest % shape[dim] * strides[v][dim];
        }
        const int64_t length = std::min(end - begin, shape[0] - begin % shape[0]);
        run(offsets, length);
        begin += length;
      }
    });
  }
};

}  // namespace warpstep
