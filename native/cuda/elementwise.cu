#include "core/ops/elementwise.h"
#include "cuda/kernel/map.cuh"
#include "cuda/kernel/strided.cuh"

namespace warpstep::cuda {
namespace {

template <class T>
struct ArithmeticMap {
  static constexpr int kLength = kPackLength<T>;
  T* out;
  const T *a, *b;
  Scalar scalar;
  Arithmetic kind;

  struct Inputs {
    Pack<T> a, b;
  };
  template <bool Aligned>
  WS_DEVICE Inputs load(int64_t first, int count) const {
    return {Pack<T>::template load<Aligned>(a + first, count),
            Pack<T>::template load<Aligned>(b + first, b ? count : 0)};
  }
  WS_DEVICE Pack<T> operator()(const Inputs& in) const {
    const float constant = scalar.get<float>();
    float results[kLength];
#pragma unroll
    for (int i = 0; i < kLength; ++i)
      results[i] = applyArithmetic(kind, convert<float>(in.a[i]), b ? convert<float>(in.b[i]) : constant);
    return Pack<T>::of(results);
  }
};

template <class T>
struct ArithmeticAny {
  Dense out, a, b;
  Scalar scalar;
  Arithmetic kind;

  WS_DEVICE void operator()(const int64_t* at) const {
    const T right = b ? Numbers::load<T>(b.data, b.dtype, at[2]) : scalar.get<T>();
    Numbers::store(out.data, out.dtype, at[0], applyArithmetic(kind, Numbers::load<T>(a.data, a.dtype, at[1]), right));
  }
};

}  // namespace
}  // namespace warpstep::cuda

void warpstep::Elementwise::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  const Layout<3> layout({&out, &a, b ? &b : &a});
  const bool contiguous =
      layout.rank == 1 && layout.strides[0][0] == 1 && layout.strides[1][0] == 1 && layout.strides[2][0] == 1;
  if (contiguous && out.dtype == a.dtype && (!b || b.dtype == a.dtype) && NarrowFloats::has(a.dtype)) {
    return dispatch(NarrowFloats{}, a.dtype, [&](auto tag) {
      using T = WS_TYPE(tag);
      mapContiguous(stream, ArithmeticMap<T>{out.as<T>(), a.as<T>(), b.as<T>(), scalar, kind}, layout.size,
                    isAligned(a.data) && isAligned(b.data));
    });
  }
  withComputeType(
      [&](auto zero) { forEachElement(stream, layout, ArithmeticAny<decltype(zero)>{out, a, b, scalar, kind}); });
}
