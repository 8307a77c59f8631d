#include "core/ops/random.h"

#include <algorithm>

#include "binding/call.h"

namespace warpstep::binding {
namespace {

DrawKey* optionalKey(Call& call) {
  return call.optionalDense(sizeof(DrawKey) / sizeof(int64_t), only(DType::Int64)).as<DrawKey>();
}

}  // namespace

WS_EXPORT_ENUM(Distribution);

WS_EXPORT(fillRandom) {
  call.stream();
  DrawKey* const state = optionalKey(call);
  const RandomSource source{state, call.address(), state != nullptr};
  const auto distribution = call.choice<Distribution>();
  const int64_t count = call.count();
  call.submit(RandomFill{source, distribution, count, call.dense(count, Floats::kMask), call.number()});
}

WS_EXPORT(dropout) {
  call.stream();
  const RandomSource source{optionalKey(call), call.address(), call.flag()};
  require(source.state, "expected a generator's state");
  const int64_t count = call.count();
  const Dense x = call.dense(count, Floats::kMask), out = call.dense(count, only(x.dtype));
  const double p = call.number();
  require(p >= 0 && p <= 1, "expected a probability");
  const auto threshold = uint32_t(std::min<double>(round(p * 0x1p32), UINT32_MAX));
  call.submit(Dropout{source, count, x, out, threshold, p < 1 ? 1 / (1 - p) : 0, optionalKey(call)});
}

}  // namespace warpstep::binding
