// Where a view keeps each element of the output, and how a thread's share of them is read.
#pragma once

#include "core/ops/elementwise.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"

namespace warpstep::cuda {

// How a view holds the elements of a pack.
enum class Access : int {
  Aligned,
  // Consecutive, from any address.
  Shifted,
  // As one element.
  Repeated,
  // As one element or two, as a column does whose rows end inside packs.
  RepeatedByRow,
  // Anywhere, as a bias does whose rows end inside packs.
  Scattered,
};

// A view keeps element i at i * stride + Σ (i / period) * jump, modulo 2^32. A dim that continues the one before it has
// no term, so a contiguous view costs one multiplication, and a bias one division more.
struct Addressing {
  Dense array;
  Access access = Access::Aligned;
  int termCount = 0;
  uint32_t stride = 0;
  // In tiles, i counts columns, and this is the stride from row to row.
  uint32_t rowStride = 0;
  // In tiles, whether the view is contiguous down the columns, and so is read across the output's order.
  bool isTransposed = false;
  struct Term {
    Divider<int32_t> period;
    uint32_t jump;
  } terms[kMaxRank - 1];

  Addressing() = default;
  // `rowDim`, unless it is 0, is the dim that numbers the rows of tiles. All the others number the columns.
  Addressing(Dense array, const Elementwise::Loops& loops, int view, int rowDim) : array(array) {
    const int64_t* strides = loops.strides[view];
    stride = uint32_t(strides[0]);
    int64_t period = 1;
    for (int dim = 1, inner = 0; dim < loops.rank; ++dim) {
      if (dim == rowDim) continue;
      period *= loops.shape[inner];
      const int64_t jump = strides[dim] - loops.shape[inner] * strides[inner];
      if (jump != 0) terms[termCount++] = {Divider<int32_t>(period), uint32_t(jump)};
      inner = dim;
    }
    if (rowDim == 0) return;
    rowStride = uint32_t(strides[rowDim]);
    isTransposed = rowStride == 1 && stride > 1;
  }

  Access accessTo(int packLength) const {
    if (packLength == 1) return Access::Aligned;
    if (stride > 1) return Access::Scattered;
    if (termCount > 0 && terms[0].period.divisor % packLength != 0)
      return stride == 0 && terms[0].period.divisor > packLength ? Access::RepeatedByRow : Access::Scattered;
    if (stride == 0) return Access::Repeated;
    const bool jumpsByPacks =
        std::all_of(terms, terms + termCount, [&](Term term) { return term.jump % packLength == 0; });
    return jumpsByPacks && isAligned(array.data, packLength * sizeOf(array.dtype)) ? Access::Aligned : Access::Shifted;
  }

  template <int Count, class IndexAt>
  WS_DEVICE void locate(uint32_t (&offsets)[Count], IndexAt indexAt) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) offsets[i] = uint32_t(indexAt(i)) * stride;
#pragma unroll 1
    for (int term = 0; term < termCount; ++term) {
      const Term own = terms[term];
#pragma unroll
      for (int i = 0; i < Count; ++i) offsets[i] += uint32_t(own.period(indexAt(i)).quotient) * own.jump;
    }
  }
};

// Calls fn with a value of the dtype, among those of which N fit in a pack.
template <int N, class... Types, class Fn>
WS_DEVICE void withElementType(TypeList<Types...>, DType dtype, Fn fn) {
  const auto attempt = [&](auto zero) {
    if constexpr (sizeof(zero) * N <= kPackBytes) {
      if (dtype == dtypeOf<decltype(zero)>()) return fn(zero), true;
    }
    return false;
  };
  (void)(attempt(Types{}) || ...);
}

// A thread's packs of one view, as they were loaded. Widening is apart, since it waits for the loads.
template <class W, int N, int Packs>
struct Loaded {
  uint32_t words[Packs][N > 1 ? 4 : sizeof(W) / 4];

  // For the accesses that need only the offset of each pack's first element.
  WS_DEVICE void load(const Addressing& view, const uint32_t (&offsets)[Packs]) {
    keepEach(view, [&](const auto* array, int i) { return packAt<N>(array + offsets[i]); });
  }

  // Pack i starts at element `share.startOf(i)`. The last may reach past `share.size`, and holds anything there.
  template <class Share>
  WS_DEVICE void loadPacks(const Addressing& view, Share share) {
    const auto starts = [&](int i) { return share.startOf(i); };
    const auto indexOf = [&](int i, int j) { return min(starts(i) + j, share.size - 1); };
    if (view.access == Access::Scattered) return gather(view, indexOf);
    uint32_t offsets[Packs];
    view.locate(offsets, starts);
    if (view.access == Access::Aligned) {
      load(view, offsets);
    } else if (view.access == Access::Shifted) {
      keepEach(view, [&](const auto* array, int i) {
        return packAt<N, false>(array + offsets[i], min(share.size - starts(i), N));
      });
    } else if (view.access == Access::Repeated) {
      keepEach(view, [&](const auto* array, int i) { return packAt<1>(array + offsets[i]); });
    } else {
      uint32_t ends[Packs];
      view.locate(ends, [&](int i) { return indexOf(i, N - 1); });
      const auto row = view.terms[0].period;
      keepEach(view, [&](const auto* array, int i) {
        const int leftInRow = row.divisor - row(starts(i)).remainder;
        const auto first = array[offsets[i]], last = array[ends[i]];
        return packOf(array, [&](int j) { return j < leftInRow ? first : last; });
      });
    }
  }

  WS_DEVICE void widen(const Addressing& view, W (&values)[Packs][N]) const {
    withElementType<N>(ElementsFor<W>{}, view.array.dtype, [&](auto zero) {
#pragma unroll
      for (int i = 0; i < Packs; ++i) {
        Pack<decltype(zero), N> pack;
#pragma unroll
        for (int word = 0; word < pack.kWords; ++word) pack.words[word] = words[i][word];
        pack.widen(values[i]);
      }
    });
    if (N > 1 && view.access == Access::Repeated) forEachElementOf([&](int i, int j) { values[i][j] = values[i][0]; });
  }

  template <class Fn>
  WS_DEVICE static void forEachElementOf(Fn fn) {
#pragma unroll
    for (int i = 0; i < Packs; ++i) {
#pragma unroll
      for (int j = 0; j < N; ++j) fn(i, j);
    }
  }

 private:
  template <int Length, bool Aligned = true, class T>
  WS_DEVICE static Pack<T, Length> packAt(const T* from, int count = Length) {
    return Pack<T, Length>::template load<Aligned>(from, count);
  }

  template <class T, class ElementAt>
  WS_DEVICE static Pack<T, N> packOf(const T*, ElementAt elementAt) {
    T elements[N];
#pragma unroll
    for (int j = 0; j < N; ++j) elements[j] = elementAt(j);
    return Pack<T, N>::of(elements);
  }

  template <class IndexOf>
  WS_DEVICE void gather(const Addressing& view, IndexOf indexOf) {
    uint32_t offsets[Packs * N];
    view.locate(offsets, [&](int i) { return indexOf(i / N, i % N); });
    keepEach(view,
             [&](const auto* array, int i) { return packOf(array, [&](int j) { return array[offsets[i * N + j]]; }); });
  }

  // Keeps packOf(the view's typed array, i) as pack i.
  template <class PackOf>
  WS_DEVICE void keepEach(const Addressing& view, PackOf packOf) {
    withElementType<N>(ElementsFor<W>{}, view.array.dtype, [&](auto zero) {
#pragma unroll
      for (int i = 0; i < Packs; ++i) {
        const auto pack = packOf(view.array.as<const decltype(zero)>(), i);
#pragma unroll
        for (int word = 0; word < pack.kWords; ++word) words[i][word] = pack.words[word];
      }
    });
  }
};

}  // namespace warpstep::cuda
