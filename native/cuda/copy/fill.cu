#include "core/ops/copy.h"
#include "cuda/kernel/map.cuh"
#include "cuda/kernel/strided.cuh"

namespace warpstep::cuda {
namespace {

template <class Bits>
struct Filler {
  static constexpr int kLength = kPackLength<Bits>;
  Bits* out;
  Bits element;

  template <bool Aligned>
  WS_DEVICE Pack<Bits> load(int64_t, int) const {
    Bits elements[kLength];
    for (auto& each : elements) each = element;
    return Pack<Bits>::of(elements);
  }
  WS_DEVICE Pack<Bits> operator()(const Pack<Bits>& pack) const { return pack; }
  WS_DEVICE void operator()(const int64_t* at) const { out[at[0]] = element; }
};

}  // namespace
}  // namespace warpstep::cuda

void warpstep::Fill::runOnCuda(cuda::Stream& stream) const {
  const Layout<1> layout({&destination});
  dispatchWidth(sizeOf(destination.dtype), [&](auto tag) {
    using Bits = WS_TYPE(tag);
    const cuda::Filler<Bits> filler{destination.as<Bits>(), Bits(bits())};
    if (layout.rank == 1 && layout.strides[0][0] == 1)
      cuda::mapContiguous(stream, filler, layout.size, true);
    else
      cuda::forEachElement(stream, layout, filler);
  });
}
