#include "core/ops/batch_norm.h"

#include <algorithm>
#include <vector>

#include "core/parallel.h"

namespace warpstep {
namespace {

constexpr int64_t kMaxGroup = 64;

// Hands out groups of neighbouring channels, wide enough that a small `inner` still reads whole cache lines.
// prepare(channel) makes a channel's state, visit(state, index) sees its elements in order, then finish(channel,
// state).
template <class Prepare, class Visit, class Finish>
void forEachChannel(ChannelShape shape, Prepare prepare, Visit visit, Finish finish) {
  const int64_t group = divideUp(kMaxGroup, shape.inner);
  parallelFor(shape.channels, group * grainFor(group * shape.perChannel()), [&](int64_t begin, int64_t end) {
    for (int64_t first = begin; first < end; first += group) {
      const int64_t count = std::min(group, end - first);
      decltype(prepare(0)) states[kMaxGroup];
      for (int64_t i = 0; i < count; ++i) states[i] = prepare(first + i);
      for (int64_t slab = 0; slab < shape.outer; ++slab) {
        int64_t index = (slab * shape.channels + first) * shape.inner;
        for (int64_t i = 0; i < count; ++i) {
          for (int64_t j = 0; j < shape.inner; ++j) visit(states[i], index++);
        }
      }
      for (int64_t i = 0; i < count; ++i) finish(first + i, states[i]);
    }
  });
}

constexpr auto kNothingToFinish = [](int64_t, const auto&) {};

template <class Basis>
struct Summing {
  Basis basis{};
  ChannelSums sums{};
};

}  // namespace

// Sums about a pivot cancel when that is far from the mean, so a first pass finds the mean for the second.
void BatchNormMoments::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    const auto value = [&](int64_t index) { return convert<double>(x.as<WS_TYPE(tag)>()[index]); };
    const auto measure = [&](auto pivotOf, auto finish) {
      forEachChannel(
          shape, [&](int64_t channel) { return Summing<double>{finiteOr(pivotOf(channel))}; },
          [&](auto& state, int64_t index) {
            const double distance = value(index) - state.basis;
            state.sums = state.sums + ChannelSums{distance, distance * distance};
          },
          [&](int64_t channel, const auto& state) {
            finish(channel, Moments::from(state.sums, state.basis, double(shape.perChannel())));
          });
    };
    std::vector<double> means(shape.channels);
    measure([&](int64_t channel) { return shape.outer > 0 ? value(channel * shape.inner) : 0; },
            [&](int64_t channel, Moments moments) { means[channel] = moments.mean; });
    measure([&](int64_t channel) { return means[channel]; },
            [&](int64_t channel, Moments moments) {
              std::visit([&](const auto& finish) { finish(channel, moments); }, step);
            });
  });
}

void BatchNormChannels::runOnCpu() const {
  for (int64_t channel = 0; channel < channels; ++channel) std::visit([&](const auto& run) { run(channel); }, step);
}

void BatchNormOutput::runOnCpu() const {
  dispatchWithWide(x.dtype, out.dtype, [&](auto in, auto result) {
    using T = WS_TYPE(in);
    using Out = WS_TYPE(result);
    forEachChannel(
        shape, [&](int64_t channel) { return map<Wide<T>>(channel); },
        [&](const auto& channel, int64_t index) {
          out.as<Out>()[index] = convert<Out>(channel.forward(convert<Wide<T>>(x.as<T>()[index]), relu));
        },
        kNothingToFinish);
  });
  countBatch();
}

void BatchNormGradientSums::runOnCpu() const {
  dispatchWithWide(dy.dtype, x.dtype, [&](auto gradient, auto input) {
    using W = Wide<WS_TYPE(gradient)>;
    forEachChannel(
        shape, [&](int64_t channel) { return Summing<ChannelMap<W>>{map<W>(channel)}; },
        [&](auto& state, int64_t index) {
          const W value = convert<W>(x.as<WS_TYPE(input)>()[index]);
          const double gated = state.basis.gate(convert<W>(dy.as<WS_TYPE(gradient)>()[index]), value, relu);
          state.sums = state.sums + ChannelSums{gated, gated * (value - state.basis.mean)};
        },
        [&](int64_t channel, const auto& state) { step(channel, state.sums); });
  });
}

void BatchNormInputGradient::runOnCpu() const {
  dispatchWithWide(dy.dtype, x.dtype, [&](auto gradient, auto input) {
    using T = WS_TYPE(gradient);
    using W = Wide<T>;
    forEachChannel(
        shape, [&](int64_t channel) { return ChannelBackward<W>::load(statistics, corrections, channel); },
        [&](const auto& channel, int64_t index) {
          const W value = convert<W>(x.as<WS_TYPE(input)>()[index]);
          dx.as<T>()[index] = convert<T>(channel.backward(convert<W>(dy.as<T>()[index]), value, relu));
        },
        kNothingToFinish);
  });
}

}  // namespace warpstep
