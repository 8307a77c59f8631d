#include "core/ops/matmul.h"

#include "binding/call.h"

namespace warpstep::binding {

WS_EXPORT(matmul) {
  call.stream();
  const int64_t m = call.count(INT32_MAX), n = call.count(INT32_MAX), k = call.count(INT32_MAX);
  require(m > 0 && n > 0 && k > 0, "an empty product has nothing to launch");
  const Matrix a{call.dense(times(m, k), Floats::kMask), call.flag()};
  const Matrix b{call.dense(times(k, n), only(a.dtype)), call.flag()};
  const uint32_t results = only(a.dtype) | (a.dtype == DType::Float64 ? 0 : only(DType::Float32));
  call.submit(Matmul{m, n, k, a, b, call.dense(times(m, n), results), call.flag()});
}

WS_EXPORT(blasVersion) {
  call.returnsNumber(0);
#ifdef WARPSTEP_WITH_CUDA
  call.returnsNumber(cuda::blasVersion());
#endif
}

}  // namespace warpstep::binding
