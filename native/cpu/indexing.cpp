#include "core/ops/indexing.h"

#include <algorithm>
#include <vector>

#include "core/dispatch.h"
#include "core/parallel.h"

namespace warpstep {

void IndexSelect::runOnCpu() const {
  parallelFor(count, grainFor(rowBytes), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t row = Integers::load<int64_t>(indices.data, indices.dtype, i);
      char* to = out.as<char>() + i * rowBytes;
      if (row >= 0 && row < rows) {
        memmove(to, x.as<char>() + row * rowBytes, rowBytes);
      } else {
        memset(to, 0, rowBytes);
        faults.raise(FaultKind::Index, i, row, rows);
      }
    }
  });
}

void IndexAdd::runOnCpu() const {
  if (!accumulate) clearing().runOnCpu();
  // Sorted by row and then by position, each row's terms form one run. Whoever gets a run's first term sums it all.
  std::vector<std::pair<uint32_t, uint32_t>> terms(count);
  for (int64_t i = 0; i < count; ++i)
    terms[i] = {rowOf(Integers::load<int64_t>(indices.data, indices.dtype, i)), uint32_t(i)};
  std::sort(terms.begin(), terms.end());
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    parallelFor(count, grainFor(rowLength), [&](int64_t begin, int64_t end) {
      std::vector<double> totals(rowLength);
      const auto addTo = [&](auto* row) {
        using Out = std::remove_pointer_t<decltype(row)>;
        for (int64_t i = 0; i < rowLength; ++i) row[i] = convert<Out>(convert<double>(row[i]) + totals[i]);
      };
      for (int64_t head = begin; head < end; ++head) {
        const int64_t row = terms[head].first;
        if (row == rows || (head > 0 && terms[head - 1].first == row)) continue;
        std::fill(totals.begin(), totals.end(), 0.0);
        for (int64_t term = head; term < count && terms[term].first == row; ++term) {
          const T* values = x.as<T>() + terms[term].second * rowLength;
          for (int64_t i = 0; i < rowLength; ++i) totals[i] += convert<double>(values[i]);
        }
        if (out.dtype == x.dtype)
          addTo(out.as<T>() + row * rowLength);
        else
          addTo(out.as<Wide<T>>() + row * rowLength);
      }
    });
  });
}

}  // namespace warpstep
