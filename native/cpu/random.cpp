#include "core/ops/random.h"

#include <algorithm>

#include "core/parallel.h"

namespace warpstep {
namespace {

// Calls visit(group, first, size) for each group of `count` elements. The last one may be short.
template <class Visit>
void forEachGroup(int64_t count, const Visit& visit) {
  parallelFor(divideUp(count, kRandomGroup), kElementGrain / kRandomGroup, [&](int64_t begin, int64_t end) {
    for (int64_t group = begin, first = begin * kRandomGroup; group < end; ++group, first += kRandomGroup)
      visit(group, first, int(std::min<int64_t>(kRandomGroup, count - first)));
  });
}

}  // namespace

void RandomFill::runOnCpu() const {
  const DrawKey key = source.key();
  withTypes([&](auto tag, auto kind) {
    using T = WS_TYPE(tag);
    constexpr Distribution kKind = decltype(kind)::value;
    forEachGroup(count, [&](int64_t group, int64_t first, int size) {
      // With a seed, every dtype is the rounded double.
      std::conditional_t<kKind == Distribution::SeededNormal, double, Wide<T>> values[kRandomGroup];
      draw<kKind, T>(key, group, values);
      for (int i = 0; i < size; ++i) out.as<T>()[first + i] = convert<T>(values[i]);
    });
  });
  source.advance();
}

void Dropout::runOnCpu() const {
  const DrawKey key = source.key();
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    forEachGroup(count, [&](int64_t group, int64_t first, int size) {
      Wide<T> values[kRandomGroup] = {};
      for (int i = 0; i < size; ++i) values[i] = convert<Wide<T>>(x.as<T>()[first + i]);
      apply(key, group, values);
      for (int i = 0; i < size; ++i) out.as<T>()[first + i] = convert<T>(values[i]);
    });
  });
  if (usedKey) *usedKey = key;
  source.advance();
}

}  // namespace warpstep
