// Winograd's F(2 × 2, 3 × 3): a tile of 2 × 2 outputs takes 16 products for each pair of channels, not 36. Unlike
// larger tiles and FFTs, it is as accurate as the plain sum, and an output depends on nothing outside its window.
//
// A block takes 32 tiles and 64 output channels, and goes through the input channels 8 at a time. Each thread
// transforms the 4 × 4 pixels of one tile and channel. Then each half warp multiplies at one of the 16 points of the
// transform, with 8 tiles by 16 channels for each thread. Last, the sums change hands in shared memory and are
// transformed back.
#include "cuda/images/winograd.h"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "math/batch_norm.h"

namespace warpstep::cuda {
namespace {

constexpr int kPoints = 16, kTiles = 32, kOutputs = 64, kDepth = 8;
// Rows of 36 floats spread both layouts' accesses over the banks.
constexpr int kPitch = 36;
constexpr int kFewestChannels = 16;

struct Stage {
  float weights[kPoints][kDepth][kOutputs];
  float pixels[kPoints][kDepth][kPitch];
};
constexpr int kWeightsPerStage = kPoints * kDepth * kOutputs;

union Shared {
  Stage stages[2];
  // Half of the output channels at a time.
  float sums[kPoints][kTiles][kPitch];
};

// Offsets wrap around in the padding, and fit 31 bits inside.
struct Image {
  float* data;
  int channels, rows, columns;
  uint32_t perImage, perChannel, perRow, perColumn;

  Image(const Dense& dense, int64_t channels, int rows, int columns, bool channelsLast)
      : data(dense.as<float>()),
        channels(int(channels)),
        rows(rows),
        columns(columns),
        perImage(uint32_t(channels * rows * columns)),
        perChannel(channelsLast ? 1 : rows * columns),
        perRow(columns * (channelsLast ? uint32_t(channels) : 1)),
        perColumn(channelsLast ? uint32_t(channels) : 1) {}

  WS_DEVICE bool holds(int row, int column) const { return uint32_t(row) < rows && uint32_t(column) < columns; }
};

// An input gradient is the convolution of y's gradient with the weight, flipped and with its channels swapped.
struct Problem {
  Image weight, from, to;
  bool flipped, channelsLast, relu;
  const float* bias;
  int top, left;
  int steps, tiles;
  Divider<int32_t> tileColumns, tileRows, outputBlocks;

  struct Corner {
    int image, row, column;
  };
  WS_DEVICE Corner cornerOf(int tile) const {
    const auto [line, column] = tileColumns(tile);
    const auto [image, row] = tileRows(line);
    return {image, 2 * row, 2 * column};
  }
  int64_t blocks() const { return divideUp(tiles, kTiles) * outputBlocks.divisor; }
};

Problem problemOf(const Convolution& op) {
  const bool flipped = op.pass == ConvolutionPass::InputGradient;
  const Image x(op.x, op.inChannels, op.rows.input, op.columns.input, op.channelsLast);
  const Image y(op.y, op.outChannels, op.rows.output, op.columns.output, op.channelsLast);
  const Image &from = flipped ? y : x, &to = flipped ? x : y;
  const int64_t tileRows = divideUp(to.rows, 2), tileColumns = divideUp(to.columns, 2);
  return {Image(op.weight, op.inChannels, 3, 3, op.channelsLast),
          from,
          to,
          flipped,
          op.channelsLast,
          op.relu,
          op.bias.as<float>(),
          flipped ? 2 - op.rows.padding : op.rows.padding,
          flipped ? 2 - op.columns.padding : op.columns.padding,
          int(divideUp(from.channels, kDepth)),
          int(op.batch * tileRows * tileColumns),
          Divider<int32_t>(tileColumns),
          Divider<int32_t>(tileRows),
          Divider<int32_t>(divideUp(to.channels, kOutputs))};
}

// Applies a transform of one dim to the columns of a square, and then to its rows.
template <int kIn, int kOut, class Line>
WS_DEVICE void transformSquare(const float (&in)[kIn * kIn], float (&out)[kOut * kOut], Line line) {
  float half[kOut * kIn];
#pragma unroll
  for (int column = 0; column < kIn; ++column) line(in + column, half + column, kIn);
#pragma unroll
  for (int row = 0; row < kOut; ++row) line(half + row * kIn, out + row * kOut, 1);
}

// A thread for each pair of channels. The result is the `weights` of each stage in turn, padded with zeros.
__global__ void __launch_bounds__(kOutputs* kDepth) transformWeights(Problem problem, float* transformed) {
  awaitEarlierKernels();
  const int output = blockIdx.x / problem.steps * kOutputs + threadIdx.x % kOutputs;
  const int input = blockIdx.x % problem.steps * kDepth + threadIdx.x / kOutputs;
  const Image& weight = problem.weight;
  float taps[9] = {}, points[kPoints];
  if (output < problem.to.channels && input < problem.from.channels) {
    const float* first = weight.data + (problem.flipped ? input * weight.perImage + output * weight.perChannel
                                                        : output * weight.perImage + input * weight.perChannel);
#pragma unroll
    for (int tap = 0; tap < 9; ++tap) taps[tap] = first[(problem.flipped ? 8 - tap : tap) * weight.perColumn];
  }
  transformSquare<3, 4>(taps, points, [](const float* g, float* u, int step) {
    const float ends = 0.5f * g[0] + 0.5f * g[2 * step];
    u[0] = g[0], u[step] = ends + 0.5f * g[step], u[2 * step] = ends - 0.5f * g[step], u[3 * step] = g[2 * step];
  });
#pragma unroll
  for (int point = 0; point < kPoints; ++point)
    transformed[int64_t(blockIdx.x) * kWeightsPerStage + point * kDepth * kOutputs + threadIdx.x] = points[point];
}

// One thread's tile of the input, channel after channel.
class TileReader {
 public:
  WS_DEVICE TileReader(const Problem& problem, int firstTile)
      : from_(problem.from),
        tile_(problem.channelsLast ? threadIdx.x / kDepth : threadIdx.x % kTiles),
        depth_(problem.channelsLast ? threadIdx.x % kDepth : threadIdx.x / kTiles) {
    const auto [image, row, column] = problem.cornerOf(min(firstTile + tile_, problem.tiles - 1));
    const int top = row - problem.top, left = column - problem.left;
    first_ = image * from_.perImage + top * from_.perRow + left * from_.perColumn;
#pragma unroll
    for (int i = 0; i < kPoints; ++i) inside_ |= from_.holds(top + i / 4, left + i % 4) << i;
  }

  WS_DEVICE void load(int step) {
    const int channel = step * kDepth + depth_, inside = channel < from_.channels ? inside_ : 0;
    const uint32_t first = first_ + channel * from_.perChannel;
#pragma unroll
    for (int i = 0; i < kPoints; ++i)
      pixels_[i] = inside >> i & 1 ? from_.data[first + i / 4 * from_.perRow + i % 4 * from_.perColumn] : 0.f;
  }

  WS_DEVICE void transformInto(Stage& stage) const {
    float points[kPoints];
    transformSquare<4, 4>(pixels_, points, [](const float* d, float* v, int step) {
      v[0] = d[0] - d[2 * step], v[step] = d[step] + d[2 * step];
      v[2 * step] = d[2 * step] - d[step], v[3 * step] = d[step] - d[3 * step];
    });
#pragma unroll
    for (int point = 0; point < kPoints; ++point) stage.pixels[point][depth_][tile_] = points[point];
  }

 private:
  const Image& from_;
  const int tile_, depth_;
  uint32_t first_;
  int inside_ = 0;
  float pixels_[kPoints];
};

// A thread's share of a row: `kRuns` runs of four floats, 16 apart.
template <int kRuns>
WS_DEVICE void loadRuns(const float* first, float (&values)[4 * kRuns]) {
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const float4 four = *reinterpret_cast<const float4*>(first + 16 * run);
    values[4 * run] = four.x, values[4 * run + 1] = four.y, values[4 * run + 2] = four.z, values[4 * run + 3] = four.w;
  }
}

WS_DEVICE void writeOutputs(const Problem& problem, const Shared& shared, int firstTile, int firstOutput) {
  const Image& to = problem.to;
#pragma unroll 2
  for (int slow = threadIdx.x / kWarp; slow < kTiles; slow += kBlock / kWarp) {
    const int lane = threadIdx.x % kWarp;
    const int tile = problem.channelsLast ? slow : lane, output = problem.channelsLast ? lane : slow;
    if (firstTile + tile >= problem.tiles || firstOutput + output >= to.channels) continue;
    float points[kPoints], pixels[4];
#pragma unroll
    for (int point = 0; point < kPoints; ++point) points[point] = shared.sums[point][tile][output];
    transformSquare<4, 2>(points, pixels, [](const float* m, float* y, int step) {
      y[0] = m[0] + m[step] + m[2 * step], y[step] = m[step] - m[2 * step] - m[3 * step];
    });
    const float bias = problem.bias ? problem.bias[firstOutput + output] : 0.f;
    const auto [image, top, left] = problem.cornerOf(firstTile + tile);
    const uint32_t plane = image * to.perImage + (firstOutput + output) * to.perChannel;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = top + i / 2, column = left + i % 2;
      if (to.holds(row, column))
        to.data[plane + row * to.perRow + column * to.perColumn] = rectifyIf(pixels[i] + bias, problem.relu);
    }
  }
}

__global__ void __launch_bounds__(kBlock, 1)
    multiplyTiles(const __grid_constant__ Problem problem, const float* weights) {
  awaitEarlierKernels();
  Shared& shared = *reinterpret_cast<Shared*>(dynamicShared());
  const auto [tileBlock, outputBlock] = problem.outputBlocks(blockIdx.x);
  TileReader reader(problem, tileBlock * kTiles);
  weights += int64_t(outputBlock) * problem.steps * kWeightsPerStage;
  const auto fetch = [&](int step) {
    reader.load(step);
    float* into = shared.stages[step % 2].weights[0][0] + 4 * threadIdx.x;
    const float* from = weights + int64_t(step) * kWeightsPerStage + 4 * threadIdx.x;
#pragma unroll
    for (int at = 0; at < kWeightsPerStage; at += 4 * kBlock) __pipeline_memcpy_async(into + at, from + at, kPackBytes);
  };

  const int point = threadIdx.x / 16, ownTile = threadIdx.x / 4 % 4 * 4, ownOutput = threadIdx.x % 4 * 4;
  float sums[8][16] = {};
  fetch(0);
  for (int step = 0; step < problem.steps; ++step) {
    Stage& stage = shared.stages[step % 2];
    reader.transformInto(stage);
    finishStaging();
    __syncthreads();
    if (step + 1 < problem.steps) fetch(step + 1);
#pragma unroll
    for (int depth = 0; depth < kDepth; ++depth) {
      float pixels[8], factors[16];
      loadRuns<2>(&stage.pixels[point][depth][ownTile], pixels);
      loadRuns<4>(&stage.weights[point][depth][ownOutput], factors);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int j = 0; j < 16; ++j) sums[i][j] = fmaf(pixels[i], factors[j], sums[i][j]);
      }
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const float* four = &sums[i][8 * half + 4 * run];
        *reinterpret_cast<float4*>(&shared.sums[point][ownTile + i / 4 * 16 + i % 4][ownOutput + 16 * run]) =
            float4{four[0], four[1], four[2], four[3]};
      }
    }
    __syncthreads();
    writeOutputs(problem, shared, tileBlock * kTiles, outputBlock * kOutputs + half * kOutputs / 2);
  }
}

}  // namespace

bool suitsWinograd(const Stream& stream, const Convolution& op) {
  const auto isPlain = [](const SlidingWindow& window) {
    return window.size == 3 && window.stride == 1 && window.dilation == 1;
  };
  const Properties& card = stream.properties();
  return op.x.dtype == DType::Float32 && op.pass != ConvolutionPass::WeightGradient && op.groups == 1 &&
         isPlain(op.rows) && isPlain(op.columns) && std::min(op.inChannels, op.outChannels) >= kFewestChannels &&
         card.sharedBytesPerBlock >= int(sizeof(Shared)) && 3 * problemOf(op).blocks() >= card.multiprocessors;
}

void convolveByWinograd(Stream& stream, const Convolution& op) {
  const Problem problem = problemOf(op);
  const int64_t stages = int64_t(problem.outputBlocks.divisor) * problem.steps;
  float* weights = stream.scratch<float>(stages * kWeightsPerStage);
  launch(stream, transformWeights, {stages, kOutputs * kDepth}, problem, weights);
  allowSharedBytes(stream, multiplyTiles, sizeof(Shared), 0);
  launch(stream, multiplyTiles, {problem.blocks(), kBlock, sizeof(Shared)}, problem, weights);
}

}  // namespace warpstep::cuda
