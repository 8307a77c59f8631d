#pragma once

#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

// The aligned 8-byte words that cover a misaligned pack. Three of them take fewer registers, and fewer instructions to
// shift, than Pack's two of 16 bytes. Loading and shifting are apart so that a thread can have several in flight.
struct Cover {
  static constexpr int kWordBytes = sizeof(uint2), kWords = kPackBytes / kWordBytes + 1;
  uint2 words[kWords] = {};
  unsigned skew;

  // Reads only the words that hold one of the pack's bytes from `begin` to before `end`. Unless `wanted`, it is zeros.
  WS_DEVICE void load(const void* pack, bool wanted, unsigned begin = 0, unsigned end = kPackBytes) {
    skew = reinterpret_cast<uintptr_t>(pack) % kWordBytes;
    const auto* from = reinterpret_cast<const uint2*>(static_cast<const char*>(pack) - skew);
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const bool reaches = i == 0 || skew + end > i * kWordBytes;
      if (wanted & reaches & (skew + begin < (i + 1) * kWordBytes)) words[i] = from[i];
    }
  }

  template <class T>
  WS_DEVICE Pack<T> pack() const {
    const bool skips = sizeof(T) < 8 && skew & 4;
    const auto either = [&](uint32_t low, uint32_t high) { return skips ? high : low; };
    const uint32_t halves[] = {either(words[0].x, words[0].y), either(words[0].y, words[1].x),
                               either(words[1].x, words[1].y), either(words[1].y, words[2].x),
                               either(words[2].x, words[2].y)};
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < pack.kWords; ++i)
      pack.words[i] = sizeof(T) < 4 ? __funnelshift_r(halves[i], halves[i + 1], 8 * skew) : halves[i];
    return pack;
  }
};

}  // namespace warpstep::cuda
