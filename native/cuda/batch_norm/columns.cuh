// Batch norm walks a tensor in one of two ways. Long planes are walked as runs that each belong to one channel. With
// short planes, channels-last among them, the tensor is a matrix whose every column belongs to one channel, and a
// thread keeps to one pack of columns.
#pragma once

#include <numeric>

#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/pack.cuh"
#include "math/batch_norm.h"

namespace warpstep::cuda {

inline bool hasLongPlanes(const ChannelShape& shape) { return shape.inner >= 64; }

// Whether aligned loads can read an array in packs of N. A last pack that is short is read whole, which stays in the
// allocation only if it is one access.
template <int N, class T>
bool loadsAligned(const T* array, int64_t size) {
  return isAligned(array) && (N * sizeof(T) == kPackBytes || size % N == 0);
}

// A block is this many rows of a warp's width.
constexpr int kRowsAtOnce = kBlock / kWarp, kEnoughRows = 256;

template <int N>
struct ColumnMatrix {
  int64_t size, width, rows, tiles;
  Divider<int64_t> inner, channels;

  // Several slabs make up a row, so that it is whole packs and leaves few lanes idle. The last row may be short.
  // Unless `wholePacks`, a wide slab is rather left ragged than made into so few rows that each block has little to do.
  ColumnMatrix(const ChannelShape& shape, bool wholePacks)
      : size(shape.size()), inner(shape.inner), channels(shape.channels) {
    constexpr int kTileWidth = kWarp * N;
    const int64_t slab = shape.channels * shape.inner, aligned = std::lcm<int64_t>(slab, N);
    const int64_t least = wholePacks || slab < kTileWidth || size / aligned >= kEnoughRows ? aligned : slab;
    width = least;
    while (roundUp(width, kTileWidth) * 7 > width * 8 && width * kRowsAtOnce < size) width += least;
    rows = divideUp(size, width);
    tiles = divideUp(width, kTileWidth);
  }

  WS_DEVICE int64_t channelOf(int64_t column) const { return channels(inner(column).quotient).remainder; }

  // The pack of columns from `column` on.
  struct Strip {
    int64_t column, rowLength, fullRows;
    int width, lastWidth;

    // How many of its elements exist in a row. With Aligned, rows are whole packs, and the tensor's last pack counts as
    // absent if it is short. `visitShortPack` then takes it.
    template <bool Aligned>
    WS_DEVICE int count(int64_t row) const {
      return row < fullRows ? (Aligned ? N : width) : !Aligned && row == fullRows ? lastWidth : 0;
    }
    WS_DEVICE int64_t indexIn(int64_t row) const { return row * rowLength + column; }

    // Calls visit(packs, index, count, whole) for `Rows` rows, `stride` apart, after starting the loads of them all.
    template <bool Aligned, int Rows, class Source, class Visit>
    WS_DEVICE void visitRows(const Source& source, int64_t top, int64_t stride, Visit visit) const {
      decltype(source.template load<Aligned>(0, 0)) packs[Rows];
      int counts[Rows];
#pragma unroll
      for (int i = 0; i < Rows; ++i) {
        const int64_t row = top + i * stride;
        packs[i] = source.template load<Aligned>(indexIn(row), counts[i] = count<Aligned>(row));
      }
#pragma unroll
      for (int i = 0; i < Rows; ++i)
        visit(packs[i], indexIn(top + i * stride), counts[i], std::bool_constant<Aligned>{});
    }
    // Visits what aligned rows left out, if that is in one of the rows from `top` on, `stride` apart, before `bottom`.
    template <class Source, class Visit>
    WS_DEVICE void visitShortPack(const Source& source, int64_t top, int64_t stride, int64_t bottom,
                                  Visit visit) const {
      if (lastWidth == 0 || fullRows < top || fullRows >= bottom || (fullRows - top) % stride != 0) return;
      visit(source.template load<true>(indexIn(fullRows), lastWidth), indexIn(fullRows), lastWidth, std::false_type{});
    }
  };
  WS_DEVICE Strip strip(int64_t column) const {
    const auto within = [&](int64_t length) { return int(std::clamp<int64_t>(length - column, 0, N)); };
    const int full = within(width), last = within(size - (rows - 1) * width);
    return {column, width, full == 0 ? 0 : last == full ? rows : rows - 1, full, last == full ? 0 : last};
  }
};

}  // namespace warpstep::cuda
