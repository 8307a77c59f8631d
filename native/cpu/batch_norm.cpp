#include "core/ops/batch_norm.h"

#include <algorithm>
#include <vector>

#include "core/parallel.h"

namespace warpstep {
namespace {

// Neighbouring channels are summed together, so that a small `inner` still reads whole cache lines.
constexpr int64_t kMostInGroup = 64, kMostSplits = 8, kFewestSlabsPerSplit = 256;

template <class Value>
auto perChannel(ChannelShape shape, Value value) {
  std::vector<decltype(value(0))> values(shape.channels);
  for (int64_t channel = 0; channel < shape.channels; ++channel) values[channel] = value(channel);
  return values;
}

// Each channel's sum of term(channel, index), in an order that does not depend on the number of threads.
template <class Term>
std::vector<ChannelSums> sumChannels(ChannelShape shape, Term term) {
  const int64_t group = divideUp(kMostInGroup, shape.inner), groups = divideUp(shape.channels, group);
  const int64_t splits = std::clamp<int64_t>(shape.outer / kFewestSlabsPerSplit, 1, kMostSplits);
  std::vector<ChannelSums> sums(splits * shape.channels);
  parallelFor(splits * groups, grainFor(group * shape.perChannel() / splits), [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t split = task / groups, first = task % groups * group;
      const int64_t count = std::min(group, shape.channels - first);
      double firsts[kMostInGroup] = {}, seconds[kMostInGroup] = {};
      const auto add = [&](int64_t i, int64_t index) {
        const ChannelSums terms = term(first + i, index);
        firsts[i] += terms.first;
        seconds[i] += terms.second;
      };
      for (int64_t slab = shape.outer * split / splits; slab < shape.outer * (split + 1) / splits; ++slab) {
        const int64_t start = (slab * shape.channels + first) * shape.inner;
        // A loop of its own for channels-last, which the compiler vectorises.
        for (int64_t i = 0; shape.inner == 1 && i < count; ++i) add(i, start + i);
        for (int64_t i = 0; shape.inner > 1 && i < count; ++i) {
          for (int64_t j = 0; j < shape.inner; ++j) add(i, start + i * shape.inner + j);
        }
      }
      for (int64_t i = 0; i < count; ++i) sums[split * shape.channels + first + i] = {firsts[i], seconds[i]};
    }
  });
  for (size_t i = shape.channels; i < sums.size(); ++i) sums[i % shape.channels] = sums[i % shape.channels] + sums[i];
  return sums;
}

// Calls visit(channel, index) for every element.
template <class Visit>
void forEachElement(ChannelShape shape, Visit shared) {
  const int64_t run = shape.inner == 1 ? shape.channels : shape.inner;
  parallelFor(shape.size() / run, grainFor(run), [&](int64_t begin, int64_t end) {
    const Visit visit = shared;
    for (int64_t line = begin; line < end; ++line) {
      if (shape.inner == 1) {
        for (int64_t channel = 0; channel < run; ++channel) visit(channel, line * run + channel);
      } else {
        for (int64_t i = 0, channel = line % shape.channels; i < run; ++i) visit(channel, line * run + i);
      }
    }
  });
}

template <class T>
void storeMask(const T* out, int64_t size, uint8_t* mask) {
  constexpr int N = kMaskBits<T>;
  parallelFor(divideUp(size, N), kElementGrain, [&](int64_t begin, int64_t end) {
    for (int64_t byte = begin; byte < end; ++byte) {
      unsigned bits = 0;
      for (int j = 0; j < N; ++j) bits |= passesRelu(convert<Wide<T>>(out[std::min(byte * N + j, size - 1)])) << j;
      mask[byte] = uint8_t(bits);
    }
  });
}

template <class T>
void storeMerged(const GradientMerge& merge, int64_t size, T* dy) {
  using W = Wide<T>;
  const T *first = merge.first.as<T>(), *second = merge.second.as<T>();
  const uint8_t* mask = merge.mask.as<uint8_t>();
  parallelFor(size, kElementGrain, [=](int64_t begin, int64_t end) {
    for (uint64_t i = begin; i < uint64_t(end); ++i) {
      const W sum = convert<W>(first[i]) + (second ? convert<W>(second[i]) : W(0));
      // Picked from a pair, since a branch on the mask cannot be predicted.
      const W choices[] = {0, sum};
      dy[i] = convert<T>(choices[mask ? mask[i / kMaskBits<T>] >> i % kMaskBits<T> & 1 : 1]);
    }
  });
}

}  // namespace

// Sums about a pivot cancel when that is far from the mean, so a first pass finds the mean for the second.
void BatchNormMoments::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    const auto* values = x.as<WS_TYPE(tag)>();
    const auto momentsAbout = [&](auto pivotOf) {
      const auto pivots = perChannel(shape, [&](int64_t channel) { return finiteOr(pivotOf(channel)); });
      const auto sums = sumChannels(shape, [values, pivot = pivots.data()](int64_t channel, int64_t index) {
        const double distance = convert<double>(values[index]) - pivot[channel];
        return ChannelSums{distance, distance * distance};
      });
      return perChannel(shape, [&](int64_t channel) {
        return Moments::from(sums[channel], pivots[channel], double(shape.perChannel()));
      });
    };
    const auto rough = momentsAbout(
        [&](int64_t channel) { return shape.outer > 0 ? convert<double>(values[channel * shape.inner]) : 0; });
    const auto moments = momentsAbout([&](int64_t channel) { return rough[channel].mean; });
    for (int64_t channel = 0; channel < shape.channels; ++channel)
      std::visit([&](const auto& finish) { finish(channel, moments[channel]); }, step);
  });
}

void BatchNormChannels::runOnCpu() const {
  for (int64_t channel = 0; channel < channels; ++channel) std::visit([&](const auto& run) { run(channel); }, step);
}

void BatchNormOutput::runOnCpu() const {
  dispatch(Floats{}, x.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    using W = Wide<T>;
    if (norm) {
      const auto maps = perChannel(shape, [&](int64_t channel) { return normMap<W>(channel); });
      forEachElement(shape, [maps = maps.data(), from = x.as<T>(), to = norm.as<W>()](int64_t channel, int64_t index) {
        to[index] = maps[channel].affine(convert<W>(from[index]));
      });
    }
    const auto maps = perChannel(shape, [&](int64_t channel) { return map<W>(channel); });
    dispatchFlag(bool(residual), [&](auto adds) {
      forEachElement(shape, [maps = maps.data(), from = x.as<T>(), skip = residual.as<T>(), to = out.as<T>(),
                             relu = relu](int64_t channel, int64_t index) {
        W y = maps[channel].affine(convert<W>(from[index]));
        if constexpr (decltype(adds)::value) y += convert<W>(skip[index]);
        to[index] = convert<T>(rectifyIf(y, relu));
      });
    });
    if (mask) storeMask(out.as<T>(), shape.size(), mask.as<uint8_t>());
  });
  countBatch();
}

void BatchNormGradientSums::runOnCpu() const {
  dispatchWithWide(dy.dtype, x.dtype, [&](auto gradient, auto input) {
    using T = WS_TYPE(gradient);
    using W = Wide<T>;
    if (merge) storeMerged(merge, shape.size(), dy.as<T>());
    const auto maps = perChannel(shape, [&](int64_t channel) { return map<W>(channel); });
    const auto sums = sumChannels(shape, [maps = maps.data(), upstream = dy.as<T>(), values = x.as<WS_TYPE(input)>(),
                                          relu = relu](int64_t channel, int64_t index) {
      const W value = convert<W>(values[index]);
      const double gated = maps[channel].gate(convert<W>(upstream[index]), value, relu);
      return ChannelSums{gated, gated * (value - maps[channel].mean)};
    });
    for (int64_t channel = 0; channel < shape.channels; ++channel) step(channel, sums[channel]);
  });
}

void BatchNormInputGradient::runOnCpu() const {
  dispatchWithWide(dy.dtype, x.dtype, [&](auto gradient, auto input) {
    using T = WS_TYPE(gradient);
    using W = Wide<T>;
    const auto maps =
        perChannel(shape, [&](int64_t channel) { return ChannelBackward<W>::load(statistics, corrections, channel); });
    forEachElement(shape, [maps = maps.data(), upstream = dy.as<T>(), values = x.as<WS_TYPE(input)>(), to = dx.as<T>(),
                           relu = relu](int64_t channel, int64_t index) {
      const auto map = maps[channel];
      to[index] = convert<T>(map.backward(convert<W>(upstream[index]), convert<W>(values[index]), relu));
    });
  });
}

}  // namespace warpstep
