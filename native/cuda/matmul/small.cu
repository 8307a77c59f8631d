// Small products of 16-bit matrices, which take cuBLAS longer to launch than to compute. A warp makes a 32 × 32 tile of
// the result on the tensor cores, from slices of the factors that are 32 deep and pass through shared memory. A block
// has one tile, or if tiles are many a square of four, whose warps share their slices. Several groups of warps take the
// slices of K in turn. The block then adds their float32 sums in a fixed order, with the bias and the old result, and
// rounds once.
#include "core/ops/matmul.h"
#include "cuda/matmul/masking.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kSide = 32, kMostWarps = 8;
// Tensor cores take 8 × 8 fragments, of which each lane holds two neighbours along K in one register.
constexpr int kFragment = 8, kFragments = kSide / kFragment;
// Rows in shared memory are padded, so that the rows of a fragment lie in different banks.
constexpr int kPitch = kSide + 8;

using Slice = uint16_t[kSide][kPitch];

union alignas(kPackBytes) WarpMemory {
  Slice slices[2];
  float sums[kSide][kPitch];
};

// A factor as it lies in memory: `rows` of `columns` adjacent elements. K runs along one of the two.
struct Factor {
  const uint16_t* data;
  int64_t leading, batchStride;
  int rows, columns;
  bool columnsAreK;

  Factor(const Matrix& matrix, int64_t extent, int64_t k, bool columnsAreK)
      : data(matrix.as<uint16_t>()),
        leading(matrix.leading),
        batchStride(matrix.batchStride),
        rows(int(columnsAreK ? extent : k)),
        columns(int(columnsAreK ? k : extent)),
        columnsAreK(columnsAreK) {}

  bool hasWholePacks() const { return isAligned(data) && (leading | batchStride | columns) % kFragment == 0; }
};

struct Arguments {
  Factor a, b;
  Dense out, bias;
  int64_t outLeading, outBatchStride;
  int m, n, k, blocksDown, blocksAcross;
  bool accumulate;
};

// Brings a factor's slices to shared memory, one after another. Four lanes take a row, and the warp eight rows at a
// time. Nothing touches what `fetch` loads until `store`, so the loads are in flight while the warp multiplies.
template <bool Aligned>
class SliceReader {
 public:
  WS_DEVICE SliceReader(const Factor& factor, int batch, int start, int depth, int stride, int lane)
      : rowsPerStep_(factor.columnsAreK ? 0 : stride),
        columnsPerStep_(stride - rowsPerStep_),
        leading_(factor.leading) {
    const int row = (factor.columnsAreK ? start : depth) + lane / 4;
    const int column = (factor.columnsAreK ? depth : start) + lane % 4 * kFragment;
    rowsLeft_ = factor.rows - row;
    columnsLeft_ = factor.columns - column;
    next_ = factor.data + batch * factor.batchStride + row * leading_ + column;
    // A lane's packs are multiples of 8 elements apart, so all are misaligned alike.
    skew_ = Aligned ? 0 : int(reinterpret_cast<uintptr_t>(next_) % kPackBytes / 2);
    next_ -= skew_;
  }

  // Loads the aligned packs that cover the lane's elements.
  WS_DEVICE void fetch() {
    width_ = columnsLeft_;
    const int reach = width_ > 0 ? skew_ + min(width_, kFragment) : 0;
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const bool isInside = i * kFragment < rowsLeft_ && half * kFragment < reach;
        covers_[i][half] = Pack<uint16_t>::load(next_ + (i * leading_ + half) * kFragment, isInside);
      }
    }
    next_ += rowsPerStep_ * leading_ + columnsPerStep_;
    rowsLeft_ -= rowsPerStep_;
    columnsLeft_ -= columnsPerStep_;
  }

  // What lies outside the matrix becomes 0.
  WS_DEVICE void store(Slice& slice, int lane) const {
#pragma unroll
    for (int i = 0; i < kFragments; ++i) {
      const auto pack = Aligned ? covers_[i][0] : firstOf(unskewed(covers_[i][0], covers_[i][kHalves - 1]), width_);
      pack.storeShared(&slice[i * kFragment + lane / 4][lane % 4 * kFragment]);
    }
  }

 private:
  static constexpr int kHalves = Aligned ? 1 : 2;

  WS_DEVICE Pack<uint16_t> unskewed(const Pack<uint16_t>& low, const Pack<uint16_t>& high) const {
    uint32_t words[6];
#pragma unroll
    for (int i = 0; i < 6; ++i)
      words[i] = skew_ & 4 ? (i < 2 ? low : high).words[(i + 2) % 4] : (i < 4 ? low : high).words[i % 4];
#pragma unroll
    for (int i = 0; i < 5; ++i) words[i] = skew_ & 2 ? words[i + 1] : words[i];
    Pack<uint16_t> pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) pack.words[i] = __funnelshift_r(words[i], words[i + 1], 16 * skew_);
    return pack;
  }

  const int rowsPerStep_, columnsPerStep_;
  const int64_t leading_;
  const uint16_t* next_;
  int rowsLeft_, columnsLeft_, skew_, width_;
  Pack<uint16_t> covers_[kFragments][kHalves];
};

// fragments[i][j] is the i-th along K, and the j-th along M or N. Each lane names one row of one of four fragments.
WS_DEVICE void loadFragments(uint32_t (&fragments)[kFragments][kFragments], const Slice& slice, bool columnsAreK,
                             int lane) {
  const auto first =
      unsigned(__cvta_generic_to_shared(columnsAreK ? slice[lane] : &slice[lane % 8][lane / 8 * kFragment]));
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
    auto& to = fragments[i];
    if (columnsAreK) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(first + i * kPackBytes)
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                   : "r"(first + i * kPackBytes * kPitch)
                   : "memory");
    }
  }
}

// Adds a 16 × 8 product, 8 deep. A lane holds columns 2 (lane % 4) and the next, of rows lane / 4 and 8 further down.
template <class T>
WS_DEVICE void multiplyFragments(float (&sums)[4], uint32_t upper, uint32_t lower, uint32_t b, int lane) {
#define WS_MMA(type)                                                        \
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32." type "." type        \
               ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"   \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
               : "r"(upper), "r"(lower), "r"(b))
#if __CUDA_ARCH__ >= 800
  constexpr bool kHasBFloat16 = true;
#else
  constexpr bool kHasBFloat16 = false;
#endif
  if constexpr (std::is_same_v<T, Half>) {
    WS_MMA("f16");
  } else if constexpr (kHasBFloat16) {
    WS_MMA("bf16");
  } else {
#pragma unroll 1
    for (int pair = 0; pair < 4; ++pair) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Pack<T, 2> left{{__shfl_sync(~0u, i < 2 ? upper : lower, lane / 4 * 4 + pair)}};
        const Pack<T, 2> right{{__shfl_sync(~0u, b, (lane % 4 * 2 + i % 2) * 4 + pair)}};
        sums[i] += convert<float>(left[0]) * convert<float>(right[0]);
        sums[i] += convert<float>(left[1]) * convert<float>(right[1]);
      }
    }
  }
#undef WS_MMA
}

using Sums = float[kFragments / 2][kFragments][4];

template <class T>
WS_DEVICE void multiplySlices(Sums& sums, const Arguments& op, const Slice& ofA, const Slice& ofB, int lane) {
  uint32_t a[kFragments][kFragments], b[kFragments][kFragments];
  loadFragments(a, ofA, op.a.columnsAreK, lane);
  loadFragments(b, ofB, op.b.columnsAreK, lane);
#pragma unroll
  for (int step = 0; step < kFragments; ++step) {
#pragma unroll
    for (int i = 0; i < kFragments / 2; ++i) {
#pragma unroll
      for (int j = 0; j < kFragments; ++j)
        multiplyFragments<T>(sums[i][j], a[step][2 * i], a[step][2 * i + 1], b[step][j], lane);
    }
  }
}

WS_DEVICE void storeSums(const Sums& sums, WarpMemory& to, int lane) {
#pragma unroll
  for (int i = 0; i < kFragments; ++i) {
#pragma unroll
    for (int j = 0; j < kFragments; ++j) {
      const float* pair = sums[i / 2][j] + i % 2 * 2;
      float* place = &to.sums[i * kFragment + lane / 4][j * kFragment + lane % 4 * 2];
      *reinterpret_cast<float2*>(place) = {pair[0], pair[1]};
    }
  }
}

// The groups take the tile's rows in turn. Their sums lie `Tiles` apart, from `first` on.
template <class Out, int Tiles>
WS_DEVICE void writeTile(const Arguments& op, const WarpMemory* first, int batch, int top, int left) {
  const int lane = threadIdx.x % kWarp, groups = blockDim.x / (Tiles * kWarp);
  if (left + lane >= op.n) return;
  const float bias = op.bias ? convert<float>(op.bias.as<Out>()[left + lane]) : 0;
  Out* column = op.out.as<Out>() + batch * op.outBatchStride + top * op.outLeading + left + lane;
#pragma unroll 4
  for (int row = threadIdx.x / (Tiles * kWarp); row < min(kSide, op.m - top); row += groups) {
    Out& result = column[row * op.outLeading];
    float sum = first->sums[row][lane];
#pragma unroll
    for (int group = 1; group < kMostWarps / Tiles; ++group) {
      if (group < groups) sum += first[group * Tiles].sums[row][lane];
    }
    result = convert<Out>(sum + bias + (op.accumulate ? convert<float>(result) : 0));
  }
}

// A block has Span × Span tiles.
template <class T, bool Aligned, int Span>
__global__ void __launch_bounds__(kMostWarps* kWarp, Aligned || Span > 1 ? 2 : 1)
    multiplySmall(const __grid_constant__ Arguments op) {
  awaitEarlierKernels();
  constexpr int kTiles = Span * Span;
  extern __shared__ WarpMemory warpMemory[];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, tile = warp % kTiles;
  const int blockRow = blockIdx.x / op.blocksAcross, batch = blockRow / op.blocksDown;
  const int top = blockRow % op.blocksDown * Span * kSide, left = blockIdx.x % op.blocksAcross * Span * kSide;
  const int firstDepth = warp / kTiles * kSide, stride = blockDim.x / (kTiles * kWarp) * kSide;
  WarpMemory& own = warpMemory[warp];

  Sums sums = {};
  // Each fetch comes before a barrier, or the compiler would put it off until after the products.
  if constexpr (Span == 1) {
    SliceReader<Aligned> a(op.a, batch, top, firstDepth, stride, lane), b(op.b, batch, left, firstDepth, stride, lane);
    a.fetch();
    b.fetch();
    for (int done = 0; done < op.k; done += stride) {
      a.store(own.slices[0], lane);
      a.fetch();
      b.store(own.slices[1], lane);
      b.fetch();
      __syncthreads();
      multiplySlices<T>(sums, op, own.slices[0], own.slices[1], lane);
      __syncwarp();
    }
  } else {
    // Two warps of a group load A's slices and two load B's. They use their two buffers in turn, which saves a barrier.
    const int start = (tile < Span ? top : left) + tile % Span * kSide;
    SliceReader<Aligned> reader(tile < Span ? op.a : op.b, batch, start, firstDepth, stride, lane);
    const WarpMemory &ofA = warpMemory[warp - tile + tile / Span], &ofB = warpMemory[warp - tile + Span + tile % Span];
    reader.fetch();
    for (int done = 0, buffer = 0; done < op.k; done += stride, buffer ^= 1) {
      reader.store(own.slices[buffer], lane);
      reader.fetch();
      __syncthreads();
      multiplySlices<T>(sums, op, ofA.slices[buffer], ofB.slices[buffer], lane);
    }
    __syncthreads();
  }
  storeSums(sums, own, lane);
  __syncthreads();
  const int tileTop = top + tile / Span * kSide, tileLeft = left + tile % Span * kSide;
  if (op.out.dtype == DType::Float32)
    writeTile<float, kTiles>(op, warpMemory + tile, batch, tileTop, tileLeft);
  else
    writeTile<T, kTiles>(op, warpMemory + tile, batch, tileTop, tileLeft);
}

// Fixed rather than read from the device, so that the order of the sums depends on the shapes alone.
constexpr int64_t kManyTiles = 256, kWarpsToFillADevice = 2048;

}  // namespace

void multiplySmallMatrices(Stream& stream, const Matmul& op) {
  require(std::max({op.m, op.n, op.k, op.batches}) <= 1 << 24, "the product is not small");
  const int64_t tiles = op.batches * divideUp(op.m, kSide) * divideUp(op.n, kSide);
  const int span = tiles > kManyTiles && std::min(op.m, op.n) > kSide ? 2 : 1;
  const int64_t down = divideUp(op.m, span * kSide), across = divideUp(op.n, span * kSide);
  const int64_t blocks = op.batches * down * across;
  // Groups beyond K's slices still help to write the result.
  const int64_t wantedWarps = std::max<int64_t>(4, span * span * divideUp(op.k, kSide));
  const int warps = powerOfTwoAtLeast(std::min(wantedWarps, kWarpsToFillADevice / blocks), span * span, kMostWarps);

  const Factor a(op.a, op.m, op.k, !op.a.transposed), b(op.b, op.n, op.k, op.b.transposed);
  const Arguments arguments{a,         b,         op.out,    op.bias,   op.outLeading, op.outBatchStride,
                            int(op.m), int(op.n), int(op.k), int(down), int(across),   op.accumulate};
  const Grid grid{blocks, warps * kWarp, warps * int(sizeof(WarpMemory))};
  dispatch(TypeList<Half, BFloat16>{}, op.a.dtype, [&](auto tag) {
    using T = WS_TYPE(tag);
    dispatchFlag(a.hasWholePacks() && b.hasWholePacks(), [&](auto aligned) {
      constexpr bool kAligned = decltype(aligned)::value;
      launch(stream, span == 1 ? multiplySmall<T, kAligned, 1> : multiplySmall<T, kAligned, 2>, grid, arguments);
    });
  });
}

}  // namespace warpstep::cuda
