#include "core/ops/elementwise.h"

#include "core/layout.h"

namespace warpstep {

void Elementwise::runOnCpu() const {
  const Layout<3> layout({&out, &a, b ? &b : &a});
  withComputeType([&](auto zero) {
    using T = decltype(zero);
    const T constant = scalar.get<T>();
    layout.forEachRun([&](const auto& offsets, int64_t length) {
      for (int64_t i = 0; i < length; ++i) {
        const T left = Numbers::load<T>(a.data, a.dtype, offsets[1] + i * layout.strides[1][0]);
        const T right = b ? Numbers::load<T>(b.data, b.dtype, offsets[2] + i * layout.strides[2][0]) : constant;
        Numbers::store(out.data, out.dtype, offsets[0] + i * layout.strides[0][0], applyArithmetic(kind, left, right));
      }
    });
  });
}

}  // namespace warpstep
