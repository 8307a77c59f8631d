// Fills a contiguous array with runs of bytes from anywhere: picked rows, the parts of a concat, the rows of a slice.
// A block writes one tile of the array, and each of its threads four pieces that lie a block apart. Every store is
// aligned and one block writes all of a sector, wherever the runs begin and end.
//
// A Source has kIsReadAgain, which says that runs may repeat, and tile(first, bytes), which the whole block calls. Its
// result has:
//   at(offset)    the Stretch that belongs `offset` bytes into the tile
//   runs          how many runs the tile touches, or more
//   endOf(run)    the offset at which one of them ends, which may be outside the tile
#pragma once

#include "cuda/kernel/cover.cuh"
#include "cuda/kernel/divider.cuh"

namespace warpstep::cuda {

constexpr int kPiecesPerThread = 4, kPiecesPerTile = kBlock * kPiecesPerThread;
constexpr int kMostTileBytes = kPiecesPerTile * kPackBytes;

// The rest of a run. One that does not exist reads as zeros.
struct Stretch {
  const char* from;
  int bytes;
  bool exists;
};

// A Source of runs of one length. Each block first lists where its runs are, with
// locate(firstRun, runs, list). That calls list(run, offset) with an offset from `base`, or -1 for a run of zeros.
template <class Locate>
struct EqualRuns {
  static constexpr bool kIsReadAgain = Locate::kIsReadAgain;
  static constexpr int kMostRuns = kPiecesPerTile + 1;
  const char* base;
  Locate locate;
  // A tile sees a run that is longer than itself as one of kMostTileBytes, so its arithmetic fits 32 bits.
  Divider<int64_t> runBytes;
  Divider<int32_t> seenBytes;

  EqualRuns(const void* base, int64_t runBytes, const Locate& locate)
      : base(static_cast<const char*>(base)),
        locate(locate),
        runBytes(runBytes),
        seenBytes(std::min<int64_t>(runBytes, kMostTileBytes)) {}

  struct Tile {
    const EqualRuns& source;
    const int64_t* offsets;
    int firstColumn, runs;

    WS_DEVICE int endOf(int run) const { return (run + 1) * source.seenBytes.divisor - firstColumn; }

    WS_DEVICE Stretch at(int offset) const {
      const auto [run, column] = source.seenBytes(firstColumn + offset);
      return {source.base + offsets[run] + column, source.seenBytes.divisor - column, offsets[run] >= 0};
    }
  };

  WS_DEVICE Tile tile(int64_t first, int bytes) const {
    __shared__ int64_t offsets[kMostRuns];
    const auto [firstRun, column] = runBytes(first);
    const int seenColumn = int(max(seenBytes.divisor - (runBytes.divisor - column), int64_t(0)));
    const int runs = seenBytes(seenColumn + bytes - 1).quotient + 1;
    const int64_t unseen = column - seenColumn;
    locate(firstRun, runs,
           [&](int run, int64_t offset) { offsets[run] = run == 0 && offset >= 0 ? offset + unseen : offset; });
    __syncthreads();
    return {*this, offsets, seenColumn, runs};
  }
};

template <class Source, class Piece>
WS_DEVICE void storePiece(Piece* to, Piece piece) {
  // A streaming store is evicted first, which leaves L2 to the source.
  if constexpr (Source::kIsReadAgain)
    __stcs(to, piece);
  else
    *to = piece;
}

// For runs that are whole, aligned Units.
template <class Unit, class Source>
__global__ void __launch_bounds__(kBlock) gatherUnits(char* out, int64_t size, const __grid_constant__ Source source) {
  awaitEarlierKernels();
  constexpr int kUnitBytes = sizeof(Unit), kTileBytes = kPiecesPerTile * kUnitBytes;
  const int64_t first = int64_t(blockIdx.x) * kTileBytes;
  const int bytes = int(min(size - first, int64_t(kTileBytes)));
  const auto tile = source.tile(first, bytes);
  Unit units[kPiecesPerThread] = {};
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    const Stretch stretch = tile.at(min(int(i * kBlock + threadIdx.x) * kUnitBytes, bytes - kUnitBytes));
    if (stretch.exists) units[i] = *reinterpret_cast<const Unit*>(stretch.from);
  }
  Unit* to = reinterpret_cast<Unit*>(out + first) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    if (int(i * kBlock + threadIdx.x) * kUnitBytes < bytes) storePiece<Source>(to + i * kBlock, units[i]);
  }
}

// The pack at `start`, in which a run ends. The runs after it fill the rest, as far as the tile goes.
template <class Tile>
WS_DEVICE Pack<uint8_t> joinRuns(const Tile& tile, int start, const Stretch& first, int tileBytes) {
  const int room = min(tileBytes - start, kPackBytes);
  Cover head;
  head.load(first.from, first.exists, 0, first.bytes);
  int filled = first.bytes;
  // The bytes from `filled` on.
  uint32_t masks[Pack<uint8_t>::kWords];
  const auto loadNext = [&] {
    const Stretch next = tile.at(start + min(filled, room - 1));
    Cover tail;
    tail.load(next.from - filled, filled < room && next.exists, filled, min(filled + next.bytes, kPackBytes));
#pragma unroll
    for (int i = 0; i < Pack<uint8_t>::kWords; ++i) masks[i] = __funnelshift_lc(0, ~0u, max(8 * filled - 32 * i, 0));
    filled += next.bytes;
    return tail.pack<uint8_t>();
  };
  auto tail = loadNext();
  auto pack = head.pack<uint8_t>();
#pragma unroll 1
  for (;; tail = loadNext()) {
#pragma unroll
    for (int i = 0; i < pack.kWords; ++i) pack.words[i] = (pack.words[i] & ~masks[i]) | (tail.words[i] & masks[i]);
    if (filled >= room) return pack;
  }
}

// For runs that are not whole packs. A seam, a pack that joins runs, costs twice as much as one that lies within a run.
// So a thread for each run makes those, where they hold up fewer warps, and hands them over in shared memory.
template <class Source>
__global__ void __launch_bounds__(kBlock)
    splicePacks(uint8_t* out, int64_t size, const __grid_constant__ Source source) {
  awaitEarlierKernels();
  __shared__ uint4 seams[kPiecesPerTile];
  const int64_t first = int64_t(blockIdx.x) * kMostTileBytes;
  const int bytes = int(min(size - first, int64_t(kMostTileBytes)));
  const auto tile = source.tile(first, bytes);
  out += first;
#pragma unroll 1
  for (int run = threadIdx.x; run < tile.runs; run += kBlock) {
    const int end = tile.endOf(run), start = end & -kPackBytes;
    if (end <= 0 || end > bytes || end == start) continue;
    const Stretch stretch = tile.at(start);
    // The first run that ends in a pack makes it.
    if (start + stretch.bytes != end) continue;
    const auto pack = joinRuns(tile, start, stretch, bytes);
    seams[start / kPackBytes] = bitCast<uint4>(pack);
    if (start + kPackBytes > bytes) pack.template store<false>(out + start, bytes - start);
  }

  const auto offsetOf = [](int piece) { return int(piece * kBlock + threadIdx.x) * kPackBytes; };
  Cover covers[kPiecesPerThread];
  bool isSeam[kPiecesPerThread];
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    const Stretch stretch = tile.at(min(offsetOf(i), bytes - 1));
    isSeam[i] = stretch.bytes < kPackBytes;
    covers[i].load(stretch.from, !isSeam[i] & stretch.exists);
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kPiecesPerThread; ++i) {
    uint4 pack = bitCast<uint4>(covers[i].template pack<uint8_t>());
    if (isSeam[i]) pack = seams[i * kBlock + threadIdx.x];
    if (offsetOf(i) + kPackBytes <= bytes) storePiece<Source>(reinterpret_cast<uint4*>(out + offsetOf(i)), pack);
  }
}

inline bool canSplice(const void* out, int64_t meanRunBytes) { return meanRunBytes >= kPackBytes && isAligned(out); }

template <class Source>
void spliceRuns(Stream& stream, void* out, int64_t size, const Source& source) {
  launch(stream, splicePacks<Source>, {divideUp(size, kMostTileBytes)}, static_cast<uint8_t*>(out), size, source);
}

// `grain` is the bitwise or of every run's address and length.
template <int Bytes = kPackBytes, class Source>
void gatherRuns(Stream& stream, void* out, int64_t size, const Source& source, int64_t meanRunBytes, uint64_t grain) {
  if constexpr (Bytes > 1) {
    if (grain % Bytes != 0 || !isAligned(out, Bytes)) {
      if (canSplice(out, meanRunBytes)) return spliceRuns(stream, out, size, source);
      return gatherRuns<Bytes / 2>(stream, out, size, source, meanRunBytes, grain);
    }
  }
  launch(stream, gatherUnits<RawBits<Bytes>, Source>, {divideUp(size, kPiecesPerTile * Bytes)}, static_cast<char*>(out),
         size, source);
}

}  // namespace warpstep::cuda
