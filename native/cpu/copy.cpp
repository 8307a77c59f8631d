#include "core/ops/copy.h"

#include "core/dispatch.h"
#include "core/layout.h"

namespace warpstep {
namespace {

template <class To, class From>
void copyRun(void* destination, int64_t toStride, const void* source, int64_t fromStride, int64_t length,
             SignFlips flips) {
  auto* to = static_cast<To*>(destination);
  const auto* from = static_cast<const From*>(source);
  if (toStride == 1 && fromStride == 1 && !flips.any()) {
    for (int64_t i = 0; i < length; ++i) to[i] = convert<To>(from[i]);
  } else {
    for (int64_t i = 0; i < length; ++i) to[i * toStride] = convertFlipped<To>(from[i * fromStride], flips);
  }
}

}  // namespace

void Copy::runOnCpu() const {
  decltype(&copyRun<float, float>) run = nullptr;
  dispatch(AnyType{}, destination.dtype, [&](auto to) {
    dispatch(AnyType{}, source.dtype, [&](auto from) { run = copyRun<WS_TYPE(to), WS_TYPE(from)>; });
  });
  const Layout<2> layout({&destination, &source});
  const int toSize = sizeOf(destination.dtype), fromSize = sizeOf(source.dtype);
  layout.forEachRun([&](const auto& offsets, int64_t length) {
    run(destination.as<char>() + offsets[0] * toSize, layout.strides[0][0], source.as<char>() + offsets[1] * fromSize,
        layout.strides[1][0], length, flips());
  });
}

void Concat::runOnCpu() const {
  forEachCopy([](const Copy& copy) { copy.runOnCpu(); });
}

void Fill::runOnCpu() const {
  const Layout<1> layout({&destination});
  dispatchWidth(sizeOf(destination.dtype), [&](auto tag) {
    using Bits = WS_TYPE(tag);
    const Bits element = Bits(bits());
    const int64_t stride = layout.strides[0][0];
    layout.forEachRun([&](const auto& offsets, int64_t length) {
      Bits* to = destination.as<Bits>() + offsets[0];
      for (int64_t i = 0; i < length; ++i) to[i * stride] = element;
    });
  });
}

}  // namespace warpstep
