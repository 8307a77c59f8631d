// The one kernel of every elementwise op.
//
// Elements are numbered in the output's memory order and cut into packs of N. A thread takes 16 of them (fewer in a
// 64-bit type), in packs that lie a block apart, so a warp's accesses are consecutive and all of a thread's loads are
// in flight together. N is 8 when every view is at most 16 bits wide, 4 beside a float32, and 1 when the output cannot
// be stored in aligned packs, or when an input is transposed and the block takes a tile instead: see tiles.cuh.
// The formula, the dtypes and how each input is read are chosen at run time, by branches that the whole grid takes
// alike and that a thread passes once for all its elements. So a new op adds no kernel.
#include "cuda/elementwise/shortcuts.cuh"
#include "cuda/elementwise/tiles.cuh"
#include "cuda/kernel/strided.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 128;

// The float64 functions of one input are bound by instructions, and more elements share the loading of their constants.
template <class W, int Arity>
constexpr int kElementsPerThread = std::is_same_v<W, float>                 ? 16
                                   : std::is_same_v<W, double> && Arity > 1 ? 4
                                                                            : 8;

template <class W, int Arity>
struct Arguments {
  using Tiles = Tiling<W, kElementsPerThread<W, Arity>>;

  Formula formula;
  int size;
  Tiles tiles;
  Addressing out, views[Arity];
  Scalar scalars[Arity];
};

// A thread's packs in the output's order. Those past the end stand for the last, so that loads need no test.
template <int N>
struct Share {
  int first, size;

  WS_DEVICE int startOf(int pack) const { return min(first + pack * kThreads * N, (size - 1) & -N); }
  // Elements from the pack's first to the output's end. It is not positive for a pack past the end.
  WS_DEVICE int leftAt(int pack) const { return size - first - pack * kThreads * N; }
};

template <class T, class W, int N>
WS_DEVICE Pack<T, N> packOfResults(const W (&results)[N]) {
  if constexpr (std::is_same_v<T, Bool> && N > 1) {
    // In float only comparisons give bools, and the top bytes of their 0 and 1 differ in the lowest bit.
    const auto topBytes = [&](int i) {
      return __byte_perm(__float_as_uint(results[i]), __float_as_uint(results[i + 1]), 0x73);
    };
    Pack<T, N> pack;
#pragma unroll
    for (int i = 0; i < N; i += 4) pack.words[i / 4] = __byte_perm(topBytes(i), topBytes(i + 2), 0x5410) & 0x01010101;
    return pack;
  } else {
    return Pack<T, N>::of(results);
  }
}

// Tiles of 16-bit elements have few bytes in flight for each thread, so they need many threads and so few registers.
template <class W, int N, int Arity>
constexpr int kBlocksAtOnce = std::is_same_v<W, float> && N == 1 && Arity < 3 ? 3 : 0;

template <class W, int N, int Arity>
__global__ void __launch_bounds__(N == 1 ? kThreadsPerTileRow * kTallestTile : kThreads, kBlocksAtOnce<W, N, Arity>)
    evaluateFormula(const __grid_constant__ Arguments<W, Arity> op) {
  awaitEarlierKernels();
  constexpr int kPacks = kElementsPerThread<W, Arity> / N;
  using Input = Loaded<W, N, kPacks>;
  const bool isTiled = N == 1 && op.tiles.rows > 0;
  const Share<N> share{int(blockIdx.x * (kThreads * kPacks) + threadIdx.x) * N, op.size};
  if (!isTiled && share.first >= share.size) return;
  const auto corner = isTiled ? op.tiles.corner() : decltype(op.tiles.corner()){};
  const auto locate = [&](const Addressing& view, bool transposed, uint32_t(&offsets)[kPacks]) {
    if constexpr (N == 1) {
      if (isTiled) return op.tiles.locate(view, transposed, corner, offsets);
    }
    view.locate(offsets, [&](int i) { return share.startOf(i); });
  };

  Input inputs[Arity];
#pragma unroll
  for (int input = 0; input < Arity; ++input) {
    const Addressing& view = op.views[input];
    if (!view.array) continue;
    if constexpr (N == 1) {
      uint32_t offsets[kPacks];
      locate(view, view.isTransposed, offsets);
      inputs[input].load(view, offsets);
    } else {
      inputs[input].loadPacks(view, share);
    }
  }
  W values[Arity][kPacks][N];
#pragma unroll
  for (int input = 0; input < Arity; ++input) {
    if (op.views[input].array) {
      inputs[input].widen(op.views[input], values[input]);
      if constexpr (N == 1) {
        if (op.views[input].isTransposed) op.tiles.transpose(values[input]);
      }
    } else {
      const W scalar = op.scalars[input].template get<W>();
      Input::forEachElementOf([&](int i, int j) { values[input][i][j] = scalar; });
    }
  }

  auto& results = values[0];
  const DType dtype = op.out.array.dtype;
  const bool narrow = N == 8 || dtype == DType::Float16 || dtype == DType::BFloat16;
  dispatchFormula<W, Arity>(op.formula, [&](auto formula) {
    withCheapestForm(formula, narrow, values[Arity - 1][0][0], [&](auto form) {
      Input::forEachElementOf([&](int i, int j) {
        if constexpr (Arity == 1) results[i][j] = form(values[0][i][j]);
        if constexpr (Arity == 2) results[i][j] = form(values[0][i][j], values[1][i][j]);
        if constexpr (Arity == 3) results[i][j] = form(values[0][i][j], values[1][i][j], values[2][i][j]);
      });
    });
  });

  uint32_t offsets[kPacks];
  locate(op.out, false, offsets);
  // Of single elements, how many exist.
  const int count = isTiled ? op.tiles.count(corner) : (share.leftAt(0) + kThreads - 1) / kThreads;
  // Kept in registers, or each store would fetch it from the arguments again.
  void* out = op.out.array.data;
  asm("" : "+l"(out));
  withElementType<N>(ElementsFor<W>{}, dtype, [&](auto zero) {
    using T = decltype(zero);
    T* array = inGlobalMemory<T>(out);
    Pack<T, N> packs[kPacks];
#pragma unroll
    for (int i = 0; i < kPacks; ++i) packs[i] = packOfResults<T>(results[i]);
    if (N == 1 || share.leftAt(kPacks - 1) >= N) {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) packs[i].store(array + offsets[i], N > 1 || i < count);
    } else {
#pragma unroll
      for (int i = 0; i < kPacks; ++i) packs[i].template store<false>(array + offsets[i], min(share.leftAt(i), N));
    }
  });
}

// Launches the kernel in the longest packs that the views allow.
template <class W, int N, int Arity>
void launchPacks(Stream& stream, Arguments<W, Arity>& arguments) {
  if constexpr (N > 1) {
    const auto fits = [](const Addressing& view) { return !view.array || N * sizeOf(view.array.dtype) <= kPackBytes; };
    const bool allFit = fits(arguments.out) && std::all_of(arguments.views, arguments.views + Arity, fits);
    constexpr int kShorter = N == 8 ? 4 : 1;
    if (!allFit || arguments.out.accessTo(N) != Access::Aligned) return launchPacks<W, kShorter>(stream, arguments);
  }
  for (Addressing& view : arguments.views) view.access = view.accessTo(N);
  launch(stream, evaluateFormula<W, N, Arity>,
         {divideUp(arguments.size, kThreads * kElementsPerThread<W, Arity>), kThreads}, arguments);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::Elementwise::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  forEachSmallPiece(loops(), [&](const Loops& piece, const auto& starts) {
    dispatchSignature([&](auto zero, auto inputs) {
      using W = decltype(zero);
      constexpr int kArity = decltype(inputs)::value;
      const int rowDim = tileRowDim(piece);
      Arguments<W, kArity> arguments{formula, int(piece.size)};
      arguments.out = Addressing(out.from(starts[0]), piece, 0, rowDim);
      for (int i = 0; i < kArity; ++i) {
        if (views[i]) arguments.views[i] = Addressing(views[i].from(starts[1 + i]), piece, 1 + i, rowDim);
        arguments.scalars[i] = scalars[i];
      }
      if (rowDim == 0) return launchPacks<W, std::is_same_v<W, float> ? 8 : 1>(stream, arguments);
      arguments.tiles = {piece, rowDim};
      launch(stream, evaluateFormula<W, 1, kArity>, arguments.tiles.grid(), arguments);
    });
  });
}
