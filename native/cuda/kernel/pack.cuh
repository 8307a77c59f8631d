// Several elements moved by one instruction.
#pragma once

#include "cuda/kernel/launch.cuh"

namespace warpstep::cuda {

constexpr int kPackBytes = 16, kPacksPerLine = 8;
template <class T>
constexpr int kPackLength = kPackBytes / sizeof(T);

template <int Bytes>
using RawBits = std::conditional_t<
    Bytes == 1, uint8_t,
    std::conditional_t<Bytes == 2, uint16_t,
                       std::conditional_t<Bytes == 4, uint32_t, std::conditional_t<Bytes == 8, uint2, uint4>>>>;

WS_INLINE bool isAligned(const void* pointer, int bytes = kPackBytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// How many packs into its cache line a pointer is. Threads that start that many packs early move whole lines.
WS_DEVICE int packsIntoLine(const void* pointer) {
  return int(reinterpret_cast<uintptr_t>(pointer) / kPackBytes % kPacksPerLine);
}

// For a pointer that was itself loaded, which the compiler would otherwise have to treat as possibly shared.
template <class T>
WS_DEVICE T* inGlobalMemory(void* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return static_cast<T*>(pointer);
}

// Kept as whole words, so that nothing touches a load's result, and waits for it, before an element is asked for.
template <class T, int N = kPackLength<T>>
struct Pack {
  static constexpr int kBytes = N * sizeof(T), kWords = (kBytes + 3) / 4;
  // A pack of more than 16 bytes takes several accesses.
  static constexpr int kAccessBytes = kBytes < kPackBytes ? kBytes : kPackBytes;
  static constexpr int kAccesses = kBytes / kAccessBytes, kAccessWords = kWords / kAccesses;
  using Access = RawBits<kAccessBytes>;

  uint32_t words[kWords];

  WS_DEVICE T operator[](int i) const {
    if constexpr (sizeof(T) == 8)
      return bitCast<T>(uint2{words[2 * i], words[2 * i + 1]});
    else
      return bitCast<T>(RawBits<sizeof(T)>(words[i * sizeof(T) / 4] >> 8 * (i * sizeof(T) % 4)));
  }

  template <class From>
  WS_DEVICE static Pack of(const From (&values)[N]) {
    Pack pack{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if constexpr (N > 1 && std::is_same_v<From, float> && std::is_same_v<T, Half>) {
        if (i % 2) pack.words[i / 2] = bitCast<uint32_t>(__floats2half2_rn(values[i - 1], values[i]));
      } else if constexpr (N > 1 && std::is_same_v<From, float> && std::is_same_v<T, BFloat16>) {
        if (i % 2) pack.words[i / 2] = bitCast<uint32_t>(__floats2bfloat162_rn(values[i - 1], values[i]));
      } else if constexpr (sizeof(T) == 8) {
        const auto halves = bitCast<uint2>(convert<T>(values[i]));
        pack.words[2 * i] = halves.x;
        pack.words[2 * i + 1] = halves.y;
      } else {
        pack.words[i * sizeof(T) / 4] |= uint32_t(bitCast<RawBits<sizeof(T)>>(convert<T>(values[i])))
                                         << 8 * (i * sizeof(T) % 4);
      }
    }
    return pack;
  }

  template <class W>
  WS_DEVICE void widen(W (&values)[N]) const {
#pragma unroll
    for (int i = 0; i < N; ++i) values[i] = convert<W>((*this)[i]);
  }

  template <class To>
  WS_DEVICE Pack<To, N> as() const {
    if constexpr (std::is_same_v<To, T>) {
      return *this;
    } else {
      std::conditional_t<kIsNarrowFloat<T> || sizeof(T) == 1, float, T> values[N];
      widen(values);
      return Pack<To, N>::of(values);
    }
  }

  // With Aligned, `from` is aligned to the pack and `count` is N or none. Without, it may be anywhere and `count` any
  // number up to N: the aligned words that cover the elements are read, and shifted into place. Words that cover
  // an element never leave its allocation. Elements from `count` on are unspecified.
  template <bool Aligned = true>
  WS_DEVICE static Pack load(const T* from, int count = N) {
    Pack pack{};
    if constexpr (Aligned || N == 1) {
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) {
        if (count > 0) read(reinterpret_cast<const Access*>(from)[i], pack.words + i * kAccessWords);
      }
    } else {
      static_assert(kBytes >= 4);
      const int skew = int(reinterpret_cast<uintptr_t>(from) % kAccessBytes);
      const int needed = count > 0 ? skew + count * int(sizeof(T)) : 0;
      const auto* base = reinterpret_cast<const Access*>(reinterpret_cast<const char*>(from) - skew);
      uint32_t cover[kWords + kAccessWords] = {};
#pragma unroll
      for (int i = 0; i <= kAccesses; ++i) {
        if (needed > i * kAccessBytes) read(base[i], cover + i * kAccessWords);
      }
#pragma unroll
      for (int step = kAccessWords / 2; step > 0 && 4 * step >= int(sizeof(T)); step /= 2) {
#pragma unroll
        for (int i = 0; i < kWords + step; ++i) cover[i] = skew & 4 * step ? cover[i + step] : cover[i];
      }
#pragma unroll
      for (int i = 0; i < kWords; ++i)
        pack.words[i] = sizeof(T) < 4 ? __funnelshift_r(cover[i], cover[i + 1], 8 * skew) : cover[i];
    }
    return pack;
  }

  // To global memory. Without Aligned, a partial or misaligned pack goes element by element, which is slow: see Window.
  template <bool Aligned = true>
  WS_DEVICE void store(T* to, int count = N) const {
    if (Aligned || N == 1 ? count > 0 : count == N && isAligned(to, kAccessBytes)) {
#pragma unroll
      for (int i = 0; i < kAccesses; ++i) write(reinterpret_cast<Access*>(to) + i, words + i * kAccessWords);
    } else if (!Aligned && N > 1) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        if (i < count) to[i] = (*this)[i];
      }
    }
  }

  WS_DEVICE void storeShared(T* to) const {
    static_assert(kAccessBytes == kPackBytes);
#pragma unroll
    for (int i = 0; i < kAccesses; ++i) {
      const uint32_t* const from = words + i * kAccessWords;
      asm volatile(
          "st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(unsigned(__cvta_generic_to_shared(to)) + i * kPackBytes),
          "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
          : "memory");
    }
  }

 private:
  WS_DEVICE static void read(Access bits, uint32_t* into) {
    if constexpr (kAccessWords == 1) into[0] = bits;
    if constexpr (kAccessWords >= 2) into[0] = bits.x, into[1] = bits.y;
    if constexpr (kAccessWords == 4) into[2] = bits.z, into[3] = bits.w;
  }
  // In PTX, since the compiler splits a plain assignment back into words when it sees fit.
  WS_DEVICE static void write(Access* to, const uint32_t* from) {
    if constexpr (kAccessWords == 1) {
      *to = Access(from[0]);
    } else if constexpr (kAccessWords == 2) {
      asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(from[0]), "r"(from[1]) : "memory");
    } else {
      asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(from[0]), "r"(from[1]), "r"(from[2]),
                   "r"(from[3])
                   : "memory");
    }
  }
};

// Cuts an array into packs of N that are aligned in memory, with a short one first and last where needed. Kernels cut
// along their output, since a misaligned load costs little and a misaligned store a lot.
template <int N, class Index = int64_t>
struct Window {
  Index size;
  int lead;

  template <class T>
  WS_INLINE Window(const T* array, Index size)
      : size(size), lead(int(reinterpret_cast<uintptr_t>(array) / sizeof(T) % N)) {}

  WS_INLINE Index packs() const { return size == 0 ? 0 : (lead + size + N - 1) / N; }
  WS_INLINE bool isWhole() const { return lead == 0 && size % N == 0; }

  struct Span {
    Index first;
    int count;  // 0 past the end
  };
  // Whole says that isWhole().
  template <bool Whole = false>
  WS_DEVICE Span span(Index pack) const {
    if (Whole) return {pack * N, pack * N < size ? N : 0};
    const Index start = pack * N - lead, first = start < 0 ? 0 : start, end = start + N < size ? start + N : size;
    return {first, first < size ? int(end - first) : 0};
  }
};

}  // namespace warpstep::cuda
