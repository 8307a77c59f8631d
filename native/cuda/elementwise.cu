// The one kernel of every elementwise op.
//
// Elements are numbered in the output's memory order and cut into packs of N. A thread takes 16 of them (fewer in a
// 64-bit type), in packs that lie a block apart, so a warp's accesses are consecutive and all of a thread's loads are
// in flight together. N is 8 when every view is at most 16 bits wide, 4 when one is float32 or rows are only a multiple
// of 4 long, and 1 for anything else. Dtypes and the formula are chosen at run time, by branches that the whole grid
// takes alike and that a thread passes once for all its elements. That keeps the number of kernels independent of both.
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

// Where a view keeps each pack: at pack * step + Σ (pack / period) * jump elements, modulo 2^32. A dim that continues
// the one before it has no term, so a contiguous view costs one multiplication, and a bias one division more.
struct Addressing {
  Dense array;
  // All the elements of a pack are one.
  bool repeats = false;
  int termCount = 0;
  uint32_t step = 0;
  struct Term {
    Divider<int32_t> period;
    uint32_t jump;
  } terms[kMaxRank - 1];

  Addressing() = default;
  Addressing(Dense array, const Elementwise::Loops& loops, int view, int packLength) : array(array) {
    const int64_t* strides = loops.strides[view];
    repeats = packLength > 1 && strides[0] == 0;
    step = uint32_t(strides[0] * packLength);
    int64_t elements = 1;
    for (int dim = 1; dim < loops.rank; ++dim) {
      elements *= loops.shape[dim - 1];
      const int64_t jump = strides[dim] - loops.shape[dim - 1] * strides[dim - 1];
      if (jump != 0) terms[termCount++] = {Divider<int32_t>(elements / packLength), uint32_t(jump)};
    }
  }

  // Packs past the end stand for the last one, so that loads need no test.
  template <int Packs>
  WS_DEVICE void locate(int first, int last, uint32_t (&offsets)[Packs]) const {
#pragma unroll
    for (int i = 0; i < Packs; ++i) offsets[i] = uint32_t(min(first + i * kThreads, last)) * step;
#pragma unroll 1
    for (int term = 0; term < termCount; ++term) {
      const Term own = terms[term];
#pragma unroll
      for (int i = 0; i < Packs; ++i)
        offsets[i] += uint32_t(own.period(min(first + i * kThreads, last)).quotient) * own.jump;
    }
  }
};

template <int Arity>
struct Arguments {
  Formula formula;
  int lastPack;
  Addressing out, views[Arity];
  Scalar scalars[Arity];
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

  WS_DEVICE void load(const Addressing& view, int first, int last) {
    uint32_t offsets[kPacks];
    view.locate(first, last, offsets);
    withElementType<N>(ElementsFor<W>{}, view.array.dtype, [&](auto zero) {
      using T = decltype(zero);
      const T* array = view.array.as<T>();
      if (N > 1 && view.repeats) {
#pragma unroll
        for (int i = 0; i < kPacks; ++i) words[i][0] = Pack<T, 1>::load(array + offsets[i]).words[0];
        return;
      }
#pragma unroll
      for (int i = 0; i < kPacks; ++i) {
        const auto pack = Pack<T, N>::load(array + offsets[i]);
#pragma unroll
        for (int word = 0; word < pack.kWords; ++word) words[i][word] = pack.words[word];
      }
    });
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
    if (N > 1 && view.repeats) forEachElementOf([&](int i, int j) { values[i][j] = values[i][0]; });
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
  const int first = blockIdx.x * (kThreads * kPacks) + threadIdx.x;
  if (first > op.lastPack) return;

  Input inputs[Arity];
#pragma unroll
  for (int input = 0; input < Arity; ++input) {
    if (op.views[input].array) inputs[input].load(op.views[input], first, op.lastPack);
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
  op.out.locate(first, op.lastPack, offsets);
  withElementType<N>(ElementsFor<W>{}, op.out.array.dtype, [&](auto zero) {
    using T = decltype(zero);
#pragma unroll
    for (int i = 0; i < kPacks; ++i)
      Pack<T, N>::of(results[i]).store(op.out.array.template as<T>() + offsets[i], first + i * kThreads <= op.lastPack);
  });
}

// A part of the op whose indices fit 32 bits. Array 0 is the output, and a scalar's has no data.
struct Piece {
  Elementwise::Loops loops;
  Dense arrays[1 + kMaxArity];

  // Whether each view's rows are aligned packs of `length`, but for what is left at their ends.
  bool startsWithPacksOf(int length) const {
    for (int view = 0; view <= kMaxArity; ++view) {
      if (!arrays[view]) continue;
      const int64_t* strides = loops.strides[view];
      const int bytes = length * sizeOf(arrays[view].dtype);
      if (bytes > kPackBytes) return false;
      if (view > 0 && strides[0] == 0) continue;
      if (strides[0] != 1 || !isAligned(arrays[view].data, bytes)) return false;
      for (int dim = 1; dim < loops.rank; ++dim) {
        if (strides[dim] % length != 0) return false;
      }
    }
    return true;
  }

  // Columns [first, first + count) of every row.
  Piece columns(int64_t first, int64_t count) const {
    Piece part = *this;
    part.loops.size = loops.size / loops.shape[0] * count;
    part.loops.shape[0] = count;
    for (int view = 0; view <= kMaxArity; ++view) {
      if (arrays[view]) part.arrays[view] = arrays[view].from(first * loops.strides[view][0]);
    }
    return part;
  }
};

template <class W, int N, int Arity>
void launchPiece(Stream& stream, const Elementwise& op, const Piece& piece) {
  if constexpr (N > 1) {
    // Rows this long are worth a second launch for their last few elements.
    constexpr int64_t kLongRow = 1 << 10, kLargePiece = 1 << 20;
    const int64_t length = piece.loops.shape[0], tail = length % N;
    if (!piece.startsWithPacksOf(N) || (tail > 0 && (length < kLongRow || piece.loops.size < kLargePiece)))
      return launchPiece < W, N == 8 ? 4 : 1, Arity > (stream, op, piece);
    if (tail > 0) {
      launchPiece<W, N, Arity>(stream, op, piece.columns(0, length - tail));
      return launchPiece<W, 1, Arity>(stream, op, piece.columns(length - tail, tail));
    }
  }
  Arguments<Arity> arguments{op.formula, int(piece.loops.size / N - 1), {piece.arrays[0], piece.loops, 0, N}};
  for (int i = 0; i < Arity; ++i) {
    if (op.views[i]) arguments.views[i] = {piece.arrays[1 + i], piece.loops, 1 + i, N};
    arguments.scalars[i] = op.scalars[i];
  }
  launch(stream, evaluateFormula<W, N, Arity>, {divideUp(piece.loops.size, kThreads * kElementsPerThread<W>), kThreads},
         arguments);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::Elementwise::runOnCuda(cuda::Stream& stream) const {
  cuda::forEachSmallPiece(loops(), [&](const Loops& part, const auto& starts) {
    cuda::Piece piece{part, {out.from(starts[0])}};
    for (int i = 0; i < arity; ++i) {
      if (views[i]) piece.arrays[1 + i] = views[i].from(starts[1 + i]);
    }
    dispatchSignature([&](auto zero, auto inputs) {
      using W = decltype(zero);
      cuda::launchPiece<W, std::is_same_v<W, float> ? 8 : 1, decltype(inputs)::value>(stream, *this, piece);
    });
  });
}
