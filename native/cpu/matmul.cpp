// Each task packs panels of both inputs into the compute type and runs a register-tiled inner kernel over them.
#include "core/ops/matmul.h"

#include <algorithm>
#include <vector>

#include "core/dispatch.h"
#include "core/parallel.h"

namespace warpstep {
namespace {

// 6 rows of 2 vectors fill 12 of AVX2's 16 registers.
constexpr int kTileRows = 6, kVectorBytes = 32;
constexpr int64_t kBlockRows = 22 * kTileRows, kBlockColumns = 128, kBlockDepth = 256;

template <class W>
constexpr int kTileColumns = 2 * kVectorBytes / sizeof(W);

// Adds a[depth][kTileRows] times b[depth][kTileColumns] to a tile of a block of sums.
template <class W>
WS_INLINE void multiplyTile(const W* a, const W* b, int64_t depth, W* sums) {
  typedef W Vector __attribute__((vector_size(kVectorBytes), aligned(sizeof(W)), may_alias));
  Vector tile[kTileRows][2] = {};
  for (int64_t d = 0; d < depth; ++d, a += kTileRows, b += kTileColumns<W>) {
    const Vector* columns = reinterpret_cast<const Vector*>(b);
#pragma GCC unroll 6
    for (int row = 0; row < kTileRows; ++row) {
      tile[row][0] += a[row] * columns[0];
      tile[row][1] += a[row] * columns[1];
    }
  }
#pragma GCC unroll 6
  for (int row = 0; row < kTileRows; ++row) {
    Vector* target = reinterpret_cast<Vector*>(sums + row * kBlockColumns);
    target[0] += tile[row][0];
    target[1] += tile[row][1];
  }
}

#ifdef __x86_64__
template <class W>
__attribute__((target("avx2,fma"))) void multiplyTileAvx2(const W* a, const W* b, int64_t depth, W* sums) {
  multiplyTile(a, b, depth, sums);
}
#endif

template <class W>
auto chooseTileKernel() {
  void (*kernel)(const W*, const W*, int64_t, W*) = [](auto... operands) { multiplyTile<W>(operands...); };
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernel = multiplyTileAvx2<W>;
#endif
  return kernel;
}

// Lays `lines` rows or columns out as panels of [depth][Width], padded with zeros.
template <int Width, class T, class W>
void pack(const T* source, int64_t lineStride, int64_t depthStride, int64_t lines, int64_t depth, W* panels) {
  for (int64_t first = 0; first < lines; first += Width) {
    const int width = int(std::min<int64_t>(Width, lines - first));
    for (int64_t d = 0; d < depth; ++d, panels += Width) {
      const T* from = source + first * lineStride + d * depthStride;
      for (int i = 0; i < width; ++i) panels[i] = convert<W>(from[i * lineStride]);
      for (int i = width; i < Width; ++i) panels[i] = 0;
    }
  }
}

template <class T>
void multiplyBlock(const Matmul& op, int64_t top, int64_t left) {
  using W = Wide<T>;
  const auto kernel = chooseTileKernel<W>();
  const int64_t rows = std::min(kBlockRows, op.m - top), columns = std::min(kBlockColumns, op.n - left);
  const int64_t aLeading = op.a.leadingFor(op.m, op.k), bLeading = op.b.leadingFor(op.k, op.n);
  const int64_t aRowStride = op.a.transposed ? 1 : aLeading, aDepthStride = op.a.transposed ? aLeading : 1;
  const int64_t bColumnStride = op.b.transposed ? bLeading : 1, bDepthStride = op.b.transposed ? 1 : bLeading;

  thread_local std::vector<W> workspace((kBlockRows + kBlockColumns) * kBlockDepth + kBlockRows * kBlockColumns);
  W *aPanels = workspace.data(), *bPanels = aPanels + kBlockRows * kBlockDepth,
    *sums = bPanels + kBlockColumns * kBlockDepth;
  for (int64_t row = 0; row < roundUp(rows, kTileRows); ++row)
    std::fill_n(sums + row * kBlockColumns, roundUp(columns, kTileColumns<W>), W(0));

  for (int64_t front = 0; front < op.k; front += kBlockDepth) {
    const int64_t depth = std::min(kBlockDepth, op.k - front);
    pack<kTileRows>(op.a.as<T>() + top * aRowStride + front * aDepthStride, aRowStride, aDepthStride, rows, depth,
                    aPanels);
    pack<kTileColumns<W>>(op.b.as<T>() + left * bColumnStride + front * bDepthStride, bColumnStride, bDepthStride,
                          columns, depth, bPanels);
    for (int64_t column = 0; column < columns; column += kTileColumns<W>) {
      for (int64_t row = 0; row < rows; row += kTileRows) {
        kernel(aPanels + row * depth, bPanels + column * depth, depth, sums + row * kBlockColumns + column);
      }
    }
  }

  dispatch(TypeList<T, W>{}, op.out.dtype, [&](auto tag) {
    using Out = WS_TYPE(tag);
    for (int64_t row = 0; row < rows; ++row) {
      Out* to = op.out.as<Out>() + (top + row) * op.result().leadingFor(op.m, op.n) + left;
      W* from = sums + row * kBlockColumns;
      if (op.bias) {
        for (int64_t i = 0; i < columns; ++i) from[i] += convert<W>(op.bias.as<Out>()[left + i]);
      }
      for (int64_t i = 0; i < columns; ++i) to[i] = convert<Out>(op.accumulate ? from[i] + convert<W>(to[i]) : from[i]);
    }
  });
}

}  // namespace

void Matmul::runOnCpu() const {
  const int64_t across = divideUp(n, kBlockColumns), blocks = divideUp(m, kBlockRows) * across;
  const int64_t grain = grainFor(std::min(m, kBlockRows) * std::min(n, kBlockColumns) * k);
  dispatch(Floats{}, a.dtype, [&](auto tag) {
    parallelFor(batches * blocks, grain, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t block = task % blocks;
        multiplyBlock<WS_TYPE(tag)>(part(task / blocks, 1), block / across * kBlockRows,
                                    block % across * kBlockColumns);
      }
    });
  });
}

void PadMatrices::runOnCpu() const {
  for (int i = 0; i < count; ++i) {
    const Item& item = items[i];
    std::fill_n(item.to, item.paddedRows * item.paddedColumns, 0);
    for (int64_t row = 0; row < item.rows; ++row)
      std::copy_n(item.from + row * item.leading, item.columns, item.to + row * item.paddedColumns);
  }
}

}  // namespace warpstep
