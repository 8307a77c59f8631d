// The one kernel of every elementwise op.
//
// Elements are numbered in the output's memory order and cut into packs of N. A thread takes 16 of them (fewer in a
// 64-bit type), in packs that lie a block apart, so a warp's accesses are consecutive and all of a thread's loads are
// in flight together. N is 8 when every view is at most 16 bits wide, 4 beside a float32, and 1 when the output cannot
// be stored in aligned packs. The formula, the dtypes and how each input is read are chosen at run time, by branches
// that the whole grid takes alike and that a thread passes once for all its elements. So a new op adds no kernel.
#include "core/ops/elementwise.h"
#include "cuda/kernel/pack.cuh"
#include "cuda/kernel/strided.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 128;

template <class W>
constexpr int kElementsPerThread = std::is_same_v<W, float>    ? 16
                                   : std::is_same_v<W, double> ? 4
                                                               : 8;

// How a view holds the elements of a pack.
enum class Access : uint8_t {
  Aligned,
  // Consecutive, from any address.
  Shifted,
  // As one element.
  Repeated,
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
  struct Term {
    Divider<int32_t> period;
    uint32_t jump;
  } terms[kMaxRank - 1];

  Addressing() = default;
  Addressing(Dense array, const Elementwise::Loops& loops, int view) : array(array) {
    const int64_t* strides = loops.strides[view];
    stride = uint32_t(strides[0]);
    int64_t period = 1;
    for (int dim = 1; dim < loops.rank; ++dim) {
      period *= loops.shape[dim - 1];
      const int64_t jump = strides[dim] - loops.shape[dim - 1] * strides[dim - 1];
      if (jump != 0) terms[termCount++] = {Divider<int32_t>(period), uint32_t(jump)};
    }
  }

  Access accessTo(int packLength) const {
    if (packLength == 1) return Access::Aligned;
    if (stride > 1 || (termCount > 0 && terms[0].period.divisor % packLength != 0)) return Access::Scattered;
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

template <int Arity>
struct Arguments {
  Formula formula;
  // The first elements of the first and last packs.
  int firstStart, lastStart;
  Addressing out, views[Arity];
  Scalar scalars[Arity];
};

// The first element of each of a thread's packs. Those past the end stand for the last, so that loads need no test.
template <int N>
struct PackStarts {
  int first, last;

  WS_DEVICE bool has(int pack) const { return first + pack * kThreads * N <= last; }
  WS_DEVICE int operator()(int pack) const { return min(first + pack * kThreads * N, last); }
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
template <class W, int N>
struct Loaded {
  static constexpr int kPacks = kElementsPerThread<W> / N;
  uint32_t words[kPacks][N > 1 ? 4 : sizeof(W) / 4] = {};

  WS_DEVICE void load(const Addressing& view, PackStarts<N> starts) {
    if constexpr (N > 1) {
      if (view.access == Access::Scattered) return gather(view, starts);
    }
    uint32_t offsets[kPacks];
    view.locate(offsets, starts);
    withElementType<N>(ElementsFor<W>{}, view.array.dtype, [&](auto zero) {
      using T = decltype(zero);
      const T* array = view.array.as<T>();
      if (N == 1 || view.access == Access::Aligned)
        keepEach([&](int i) { return Pack<T, N>::load(array + offsets[i]); });
      else if (view.access == Access::Repeated)
        keepEach([&](int i) { return Pack<T, 1>::load(array + offsets[i]); });
      else
        keepEach([&](int i) { return Pack<T, N>::template load<false>(array + offsets[i]); });
    });
  }

  WS_DEVICE void gather(const Addressing& view, PackStarts<N> starts) {
    uint32_t offsets[kPacks * N];
    view.locate(offsets, [&](int i) { return starts(i / N) + i % N; });
    withElementType<N>(ElementsFor<W>{}, view.array.dtype, [&](auto zero) {
      using T = decltype(zero);
      keepEach([&](int i) {
        T elements[N];
#pragma unroll
        for (int j = 0; j < N; ++j) elements[j] = view.array.as<T>()[offsets[i * N + j]];
        return Pack<T, N>::of(elements);
      });
    });
  }

  template <class PackAt>
  WS_DEVICE void keepEach(PackAt packAt) {
#pragma unroll
    for (int i = 0; i < kPacks; ++i) {
      const auto pack = packAt(i);
#pragma unroll
      for (int word = 0; word < pack.kWords; ++word) words[i][word] = pack.words[word];
    }
  }

  WS_DEVICE void widen(const Addressing& view, W (&values)[kPacks][N]) const {
    withElementType<N>(ElementsFor<W>{}, view.array.dtype, [&](auto zero) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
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
    for (int i = 0; i < kPacks; ++i) {
#pragma unroll
      for (int j = 0; j < N; ++j) fn(i, j);
    }
  }
};

template <class W, int N, int Arity>
__global__ void __launch_bounds__(kThreads) evaluateFormula(const __grid_constant__ Arguments<Arity> op) {
  awaitEarlierKernels();
  using Input = Loaded<W, N>;
  constexpr int kPacks = Input::kPacks;
  const PackStarts<N> starts{op.firstStart + int(blockIdx.x * (kThreads * kPacks) + threadIdx.x) * N, op.lastStart};
  if (!starts.has(0)) return;

  Input inputs[Arity];
#pragma unroll
  for (int input = 0; input < Arity; ++input) {
    if (op.views[input].array) inputs[input].load(op.views[input], starts);
  }
  W values[Arity][kPacks][N];
#pragma unroll
  for (int input = 0; input < Arity; ++input) {
    if (op.views[input].array) {
      inputs[input].widen(op.views[input], values[input]);
    } else {
      const W scalar = op.scalars[input].template get<W>();
      Input::forEachElementOf([&](int i, int j) { values[input][i][j] = scalar; });
    }
  }

  auto& results = values[0];
  dispatchFormula<W, Arity>(op.formula, [&](auto formula) {
    Input::forEachElementOf([&](int i, int j) {
      W arguments[Arity];
#pragma unroll
      for (int input = 0; input < Arity; ++input) arguments[input] = values[input][i][j];
      results[i][j] = evaluateOn(formula, arguments);
    });
  });

  uint32_t offsets[kPacks];
  op.out.locate(offsets, starts);
  withElementType<N>(ElementsFor<W>{}, op.out.array.dtype, [&](auto zero) {
    using T = decltype(zero);
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      Pack<T, N>::of(results[i]).store(op.out.array.template as<T>() + offsets[i], starts.has(i));
  });
}

// Launches the kernel on elements [begin, end), in the longest packs that the views allow.
template <class W, int N, int Arity>
void launchRange(Stream& stream, Arguments<Arity>& arguments, int begin, int end) {
  // So many elements are worth a second launch for the last few.
  constexpr int kLarge = 1 << 20;
  const int tail = (end - begin) % N;
  if constexpr (N > 1) {
    const auto fits = [](const Addressing& view) { return !view.array || N * sizeOf(view.array.dtype) <= kPackBytes; };
    const bool allFit = fits(arguments.out) && std::all_of(arguments.views, arguments.views + Arity, fits);
    if (!allFit || arguments.out.accessTo(N) != Access::Aligned || (tail > 0 && end - begin < kLarge))
      return launchRange < W, N == 8 ? 4 : 1 > (stream, arguments, begin, end);
  }
  for (Addressing& view : arguments.views) view.access = view.accessTo(N);
  arguments.firstStart = begin;
  arguments.lastStart = end - tail - N;
  launch(stream, evaluateFormula<W, N, Arity>,
         {divideUp(end - tail - begin, kThreads * kElementsPerThread<W>), kThreads}, arguments);
  if (tail > 0) launchRange<W, 1>(stream, arguments, end - tail, end);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::Elementwise::runOnCuda(cuda::Stream& stream) const {
  cuda::forEachSmallPiece(loops(), [&](const Loops& piece, const auto& starts) {
    dispatchSignature([&](auto zero, auto inputs) {
      using W = decltype(zero);
      cuda::Arguments<decltype(inputs)::value> arguments;
      arguments.formula = formula;
      arguments.out = cuda::Addressing(out.from(starts[0]), piece, 0);
      for (int i = 0; i < arity; ++i) {
        if (views[i]) arguments.views[i] = cuda::Addressing(views[i].from(starts[1 + i]), piece, 1 + i);
        arguments.scalars[i] = scalars[i];
      }
      cuda::launchRange<W, std::is_same_v<W, float> ? 8 : 1>(stream, arguments, 0, int(piece.size));
    });
  });
}
