#include "binding/call.h"
#include "core/ops/convolution.h"
#include "core/ops/pooling.h"

namespace warpstep::binding {
namespace {

// Small enough that a position in a padded image fits 31 bits.
constexpr int64_t kMaxExtent = 1 << 28;

int64_t readExtent(Call& call) {
  const int64_t extent = call.count(kMaxExtent);
  require(extent > 0, "an empty image has nothing to launch");
  return extent;
}

SlidingWindow readWindow(Call& call) {
  const int64_t input = readExtent(call), size = readExtent(call), stride = readExtent(call);
  const int64_t padding = call.count(kMaxExtent), dilation = readExtent(call);
  const int64_t slack = input + 2 * padding - (size - 1) * dilation - 1;
  require(slack >= 0, "the window is larger than the image");
  return {int32_t(input),   int32_t(slack / stride + 1), int32_t(size), int32_t(stride), int32_t(padding),
          int32_t(dilation)};
}

int64_t product(int64_t a, int64_t b, int64_t c, int64_t d) { return times(times(a, b), times(c, d)); }

Dense readAligned(Call& call, int64_t count, uint32_t dtypes) {
  const Dense dense = call.dense(count, dtypes);
  require(reinterpret_cast<uintptr_t>(dense.data) % 16 == 0 && count <= INT32_MAX,
          "the view is misaligned or too large");
  return dense;
}

}  // namespace

WS_EXPORT_ENUM(ConvolutionPass);

WS_EXPORT(convolve) {
  Stream& stream = call.stream();
  Convolution op{{readExtent(call), readExtent(call), readExtent(call), readExtent(call), readWindow(call),
                  readWindow(call), call.flag()},
                 call.choice<ConvolutionPass>(),
                 {},
                 {},
                 {},
                 {},
                 false};
  require(op.inChannels % op.groups == 0 && op.outChannels % op.groups == 0, "the groups do not divide the channels");
  require(op.channelsLast || !stream.device().isCpu(), "the CPU convolves channels-last");
  op.x = readAligned(call, product(op.batch, op.inChannels, op.rows.input, op.columns.input), Floats::kMask);
  const uint32_t dtype = only(op.x.dtype);
  op.weight =
      readAligned(call, product(op.outChannels, op.inChannels / op.groups, op.rows.size, op.columns.size), dtype);
  op.y = readAligned(call, product(op.batch, op.outChannels, op.rows.output, op.columns.output), dtype);
  if (!call.skipAbsent()) op.bias = readAligned(call, op.outChannels, dtype);
  op.relu = call.flag();
  const bool fused = op.bias || op.relu;
  require(!fused || op.pass == ConvolutionPass::Forward, "only the forward pass has a bias and a ReLU");
  bool supported = true;
#ifdef WARPSTEP_WITH_CUDA
  supported = !fused || stream.device().isCpu() || cuda::canFuse(static_cast<cuda::Stream&>(stream), op);
#endif
  if (supported) call.submit(op);
  call.returns(Napi::Boolean::New(call.env(), supported));
}

WS_EXPORT(fold) {
  call.stream();
  const bool inverse = call.flag();
  constexpr uint32_t kDTypes = TypeList<Half, BFloat16>::kMask;
  Fold op{inverse ? call.destination(kDTypes) : call.source(kDTypes),
          {},
          readExtent(call),
          readExtent(call),
          readExtent(call),
          readExtent(call),
          readExtent(call),
          call.count(kMaxExtent),
          call.count(kMaxExtent),
          inverse};
  require(op.image.rank == 4 && op.image.shape[0] <= op.batch && op.image.shape[1] <= op.channels && op.block <= 2 &&
              product(op.image.shape[0], op.image.shape[1], op.image.shape[2], op.image.shape[3]) <= INT32_MAX,
          "the image does not fit its folded form");
  op.folded = readAligned(call, times(product(op.batch, op.height, op.width, op.channels), op.block * op.block),
                          only(op.image.dtype));
  call.submit(op);
}

WS_EXPORT(maxPool) {
  call.stream();
  MaxPool op{call.count(), readExtent(call), readWindow(call), readWindow(call), call.flag(), {}, {}, {}};
  for (const SlidingWindow& window : {op.rows, op.columns})
    require(window.dilation == 1 && window.padding < window.size, "a window would hold only padding");
  const int64_t taps = int64_t(op.rows.size) * op.columns.size;
  const int64_t outputs = product(op.outer, op.rows.output, op.columns.output, op.inner);
  require(taps <= INT32_MAX, "the window is too large");
  op.input = call.dense(product(op.outer, op.rows.input, op.columns.input, op.inner), Floats::kMask);
  op.output = call.dense(outputs, only(op.input.dtype));
  op.winners = call.optionalDense(outputs, WinnerTypes::kMask);
  require(op.winners || !op.backward, "expected the winners");
  if (outputs > 0) call.submit(op);
}

WS_EXPORT(cudnnVersion) {
  call.returnsNumber(0);
#ifdef WARPSTEP_WITH_CUDA
  call.returnsNumber(cuda::cudnnVersion());
#endif
}

}  // namespace warpstep::binding
