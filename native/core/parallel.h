#pragma once

#include <cstdint>
#include <functional>

namespace warpstep {

// Calls body(begin, end) for each run of `grain` indices of [0, count), on the process's pool of threads. The runs do
// not depend on the number of threads.
void parallelFor(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

// The sum of body(begin, end) over the same runs, added in order.
double parallelSum(int64_t count, int64_t grain, const std::function<double(int64_t, int64_t)>& body);

// Enough simple elements to be worth handing to another thread.
constexpr int64_t kElementGrain = 1 << 15;

// The grain for items of `elements` elements each.
inline int64_t grainFor(int64_t elements) { return elements >= kElementGrain ? 1 : kElementGrain / (elements + 1) + 1; }

void parallelCopy(void* destination, const void* source, size_t bytes);

}  // namespace warpstep
