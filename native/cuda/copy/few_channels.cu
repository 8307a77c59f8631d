// Transposes between [pixels, channels] and [channels, pixels] when there are too few channels to fill a square tile,
// as with RGB images. A block takes a run of whole pixels, and keeps it in shared memory as planes.
#include "cuda/copy/layouts.h"
#include "cuda/copy/pairs.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/strided.cuh"

namespace warpstep::cuda {
namespace {

constexpr int64_t kFewestPixels = 128;
constexpr int kUnroll = 4;

struct Image {
  int64_t pixels, planeStride;
  int tilePixels, pitch;
  Divider<int32_t> channels, tiles, packsPerPlane;
};

struct Tile {
  int64_t firstPixel, toStart, fromStart;
  int pixels;

  WS_DEVICE Tile(const Image& image, const Indexer<2, int64_t>& batches) {
    const auto [batch, tile] = image.tiles(blockIdx.x);
    const auto starts = batches(batch);
    firstPixel = int64_t(tile) * image.tilePixels;
    toStart = starts.of[kTo];
    fromStart = starts.of[kFrom];
    pixels = int(std::min<int64_t>(image.tilePixels, image.pixels - firstPixel));
  }
};

// Steps through the planes in shared memory in the order of the interleaved side.
struct Cursor {
  int at, wrapFrom, pitch;

  WS_DEVICE Cursor(const Image& image, int element)
      : wrapFrom(image.channels.divisor * image.pitch), pitch(image.pitch) {
    const auto [pixel, channel] = image.channels(element);
    at = channel * pitch + pixel;
  }
  WS_DEVICE int next() {
    const int now = at;
    at += pitch;
    if (at >= wrapFrom) at -= wrapFrom - 1;
    return now;
  }
};

template <class To, class From>
__global__ void __launch_bounds__(kBlock)
    splitChannels(To* to, const From* from, Image image, Indexer<2, int64_t> batches) {
  awaitEarlierKernels();
  constexpr int kIn = kPackLength<From>, kOut = kPackLength<To>;
  From* planes = reinterpret_cast<From*>(dynamicShared());
  const Tile tile(image, batches);
  const int channels = image.channels.divisor, size = tile.pixels * channels;
  from += tile.fromStart + tile.firstPixel * channels;

  Pack<From> packs[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const int first = (i * kBlock + threadIdx.x) * kIn;
    packs[i] = Pack<From>::template load<false>(from + first, min(kIn, size - first));
  }
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const int first = (i * kBlock + threadIdx.x) * kIn;
    if (first >= size) break;
    // What lies past the last pixel lands in the padding.
    Cursor cursor(image, first);
#pragma unroll
    for (int j = 0; j < kIn; ++j) planes[cursor.next()] = packs[i][j];
  }
  __syncthreads();

  for (int task = threadIdx.x; task < channels * image.packsPerPlane.divisor; task += kBlock) {
    const auto [channel, pack] = image.packsPerPlane(task);
    To* plane = to + tile.toStart + channel * image.planeStride + tile.firstPixel;
    const auto span = Window<kOut, int>(plane, tile.pixels).span(pack);
    const auto values = Pack<From, kOut>::template load<false>(planes + channel * image.pitch + span.first, span.count);
    values.template as<To>().template store<false>(plane + span.first, span.count);
  }
}

template <class To, class From>
__global__ void __launch_bounds__(kBlock)
    joinChannels(To* to, const From* from, Image image, Indexer<2, int64_t> batches) {
  awaitEarlierKernels();
  constexpr int kIn = kPackLength<From>, kOut = kPackLength<To>;
  From* planes = reinterpret_cast<From*>(dynamicShared());
  const Tile tile(image, batches);
  const int channels = image.channels.divisor;
  from += tile.fromStart + tile.firstPixel;

  Pack<From> packs[kUnroll];
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const auto [channel, pack] = image.packsPerPlane(i * kBlock + threadIdx.x);
    const int count = channel < channels ? min(kIn, tile.pixels - pack * kIn) : 0;
    packs[i] = Pack<From>::template load<false>(from + channel * image.planeStride + pack * kIn, count);
  }
#pragma unroll
  for (int i = 0; i < kUnroll; ++i) {
    const auto [channel, pack] = image.packsPerPlane(i * kBlock + threadIdx.x);
    if (channel < channels) packs[i].storeShared(planes + channel * image.pitch + pack * kIn);
  }
  __syncthreads();

  to += tile.toStart + tile.firstPixel * channels;
  const Window<kOut, int> window(to, tile.pixels * channels);
  for (int pack = threadIdx.x; pack < window.packs(); pack += kBlock) {
    const auto span = window.span(pack);
    Cursor cursor(image, span.first);
    From values[kOut];
#pragma unroll
    for (int j = 0; j < kOut; ++j) values[j] = planes[cursor.next()];
    Pack<To, kOut>::of(values).template store<false>(to + span.first, span.count);
  }
}

// RGB and RGBA need no shared memory: a thread reads the pixels of one pack of each plane, and sorts them in registers.
template <class To, class From, int Channels>
__global__ void __launch_bounds__(kBlock) splitColours(To* to, const From* from, int64_t planeStride,
                                                       Divider<int64_t> packsPerPlane, Indexer<2, int64_t> batches) {
  constexpr int N = kPackLength<To>;
  awaitEarlierKernels();
  const auto [batch, pack] = packsPerPlane(int64_t(blockIdx.x) * kBlock + threadIdx.x);
  if (batch >= batches.size) return;
  const auto starts = batches(batch);
  Pack<From, N> pixels[Channels];
#pragma unroll
  for (int i = 0; i < Channels; ++i)
    pixels[i] = Pack<From, N>::load(from + starts.of[kFrom] + (pack * Channels + i) * N);
#pragma unroll
  for (int channel = 0; channel < Channels; ++channel) {
    From values[N];
#pragma unroll
    for (int j = 0; j < N; ++j) values[j] = pixels[(j * Channels + channel) / N][(j * Channels + channel) % N];
    Pack<From, N>::of(values).template as<To>().store(to + starts.of[kTo] + channel * planeStride + pack * N);
  }
}

template <class To, class From>
bool trySplitColours(Stream& stream, To* to, const From* from, const Layout<2>& layout, int dim) {
  constexpr int N = kPackLength<To>;
  const int64_t channels = layout.shape[dim];
  const Layout<2> batches = batchOf(layout, dim);
  bool suits = (channels == 3 || channels == 4) && runsAreWholePacks(layout, kTo, 0, {to, dtypeOf<To>()}, N) &&
               isAligned(from, N * sizeof(From));
  for (int other = 0; other < batches.rank; ++other) suits &= batches.strides[kFrom][other] % N == 0;
  if (!suits) return false;
  launch(stream, channels == 3 ? splitColours<To, From, 3> : splitColours<To, From, 4>,
         {divideUp(layout.size / channels / N, kBlock)}, to, from, layout.strides[kTo][dim],
         Divider<int64_t>(layout.shape[0] / N), Indexer<2, int64_t>(batches));
  return true;
}

}  // namespace

bool copyFewChannels(Stream& stream, const Copy& copy, const Layout<2>& layout, int dim) {
  const bool splits = layout.shape[dim] < layout.shape[0];
  const int channelDim = splits ? dim : 0, pixelDim = splits ? 0 : dim;
  const int interleaved = splits ? kFrom : kTo, planar = splits ? kTo : kFrom;
  const int64_t channels = layout.shape[channelDim], pixels = layout.shape[pixelDim];
  if (channels > kMostChannels || pixels < kFewestPixels || layout.strides[interleaved][pixelDim] != channels)
    return false;
  // From 32 channels on, tiles are faster if they can read packs and write words.
  const int bytes = sizeOf(copy.source.dtype);
  if (splits && channels >= 32 && copy.movesBitsOnly() && (bytes == 2 || bytes == 4) &&
      runsAreWholePacks(layout, kFrom, dim, copy.source, kPackBytes / bytes) &&
      runsAreWholePacks(layout, kTo, 0, copy.destination, 4 / bytes))
    return false;

  return dispatchCommon(copy, [&](auto* to, auto* from) {
    if (splits && trySplitColours(stream, to, from, layout, dim)) return;
    constexpr int kIn = kPackBytes / sizeof *from, kOut = kPackBytes / sizeof *to, kPadding = 16;
    // Tiles of about equal size, each a multiple of 32 pixels so that all keep the first one's alignment to sectors.
    const int64_t mostPixels = kBlock * kUnroll * kIn / channels / kWarp * kWarp;
    const int tilePixels = int(roundUp(divideUp(pixels, divideUp(pixels, mostPixels)), kWarp));
    const int64_t tiles = divideUp(pixels, tilePixels);
    // An odd number of packs per plane spreads the channels over the banks.
    const int pitch = ((tilePixels + kPadding) / kIn | 1) * kIn;
    const Image image{pixels,
                      layout.strides[planar][channelDim],
                      tilePixels,
                      pitch,
                      Divider<int32_t>(channels),
                      Divider<int32_t>(tiles),
                      Divider<int32_t>(splits ? roundUp(tilePixels / kOut + 1, kPacksPerLine) : tilePixels / kIn)};
    const Layout<2> batches = batchOf(layout, dim);
    using To = std::remove_reference_t<decltype(*to)>;
    using From = std::decay_t<decltype(*from)>;
    launch(stream, splits ? splitChannels<To, From> : joinChannels<To, From>,
           {tiles * batches.size, kBlock, int(channels * pitch * sizeof(From))}, to, from, image,
           Indexer<2, int64_t>(batches));
  });
}

}  // namespace warpstep::cuda
