// Both focal losses on logits such as [N, C, H, W], where each class is a plane and a row is a pixel.
//
// A thread takes a strip: 8 bytes' worth of rows. Neighbouring threads take neighbouring strips, so every access to a
// plane is coalesced. With many classes a team of threads shares the strip, a member taking every size-th class.
// Sigmoid streams through its classes. Softmax keeps them in shared memory between the passes that sum them and the
// pass that writes their gradient; each thread has its own slots there, so no barrier guards them.
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/staging.cuh"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/kernels.h"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreads = 128, kStripBytes = 8, kClassesPerThread = 32, kLoadsAtOnce = 4, kBlocksPerMultiprocessor = 64;

template <class T>
constexpr int kStripRows = kStripBytes / sizeof(T);

struct Tiling {
  int teamShift;
  int64_t tiles;
  Divider<int64_t> byInner;
};

// Packed says that a strip's rows are neighbours in one plane, and aligned, so that one access moves them. Otherwise
// they are as many rows apart as the block has teams, and move one by one.
template <class T, bool Packed>
struct Strip {
  using W = Wide<T>;
  static constexpr int N = kStripRows<T>;
  using Unit = Pack<T, N>;

  // Those past the end stand on the last rows, which they read but never write.
  int64_t rows[N], starts[N];
  bool exists[N];
  // -1 for a row that is ignored or does not exist.
  int32_t labels[N];

  WS_DEVICE Strip(const FocalProblem& op, const Tiling& tiling, const Team<kThreads>& team, int64_t tile) {
    const int teams = kThreads >> tiling.teamShift;
    const int64_t first = tile * teams * N + team.index * (Packed ? N : 1);
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (Packed && j > 0) {
        exists[j] = exists[0], rows[j] = rows[0] + j, starts[j] = starts[0] + j;
      } else {
        exists[j] = first + j * teams < op.rows;
        rows[j] = exists[j] ? first + j * teams : op.rows - (Packed ? N : 1);
        starts[j] = rows[j] + tiling.byInner(rows[j]).quotient * op.inner * (op.classes - 1);
      }
    }
  }

  WS_DEVICE void readLabels(const FocalProblem& op) {
    int64_t given[N];
    gather(Integers{}, op.labels.values, rows, given);
#pragma unroll
    for (int j = 0; j < N; ++j) labels[j] = op.checked(exists[j] ? given[j] : -1, rows[j]);
  }

  // `plane` is an array's start, moved on by a class.
  WS_DEVICE Unit load(const T* plane) const {
    if constexpr (Packed) {
      return Unit::load(plane + starts[0]);
    } else {
      T values[N];
#pragma unroll
      for (int j = 0; j < N; ++j) values[j] = plane[starts[j]];
      return Unit::of(values);
    }
  }

  template <class Out>
  WS_DEVICE void store(Out* plane, const W (&values)[N]) const {
    if constexpr (Packed) {
      Pack<Out, N>::of(values).store(plane + starts[0], exists[0] ? N : 0);
    } else {
#pragma unroll
      for (int j = 0; j < N; ++j) {
        if (exists[j]) plane[starts[j]] = convert<Out>(values[j]);
      }
    }
  }

  // Calls visit(column, unit) for this member's classes.
  template <class Visit>
  WS_DEVICE void forEachClass(const FocalProblem& op, const Team<kThreads>& team, Visit visit) const {
#pragma unroll 1
    for (int first = team.member; first < int(op.classes); first += kLoadsAtOnce * team.size) {
      Unit units[kLoadsAtOnce];
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i)
        units[i] = load(op.logits.as<T>() + min(first + i * team.size, int(op.classes) - 1) * op.inner);
#pragma unroll
      for (int i = 0; i < kLoadsAtOnce; ++i) {
        if (first + i * team.size < int(op.classes)) visit(first + i * team.size, units[i]);
      }
    }
  }
};

// Plain says that γ is 2, the loss is reduced, and there is no upstream gradient for each element.
template <class T, bool Packed, bool Plain>
__global__ void __launch_bounds__(kThreads) sigmoidFocalPlanes(SigmoidFocal op, Tiling tiling, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  constexpr int N = kStripRows<T>;
  const Team<kThreads> team(tiling.teamShift, true);
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    Strip<T, Packed> strip(op, tiling, team, tile);
    strip.readLabels(op);
    W weights[N];
#pragma unroll
    for (int j = 0; j < N; ++j) weights[j] = op.rowWeight<W>(strip.rows[j], strip.labels[j]);

    strip.forEachClass(op, team, [&](int column, const Pack<T, N>& logits) {
      const int64_t plane = column * op.inner;
      W upstream[N] = {}, losses[N], grads[N];
      if (!Plain && op.upstream) gather(Floats{}, op.upstream.from(plane), strip.starts, upstream);
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const W factor = !Plain && op.upstream ? gradFactor * upstream[j] : gradFactor;
        const auto term = op.solveElement<Plain>(convert<W>(logits[j]), column == strip.labels[j], weights[j], factor);
        losses[j] = strip.labels[j] < 0 ? W(0) : term.loss;
        grads[j] = strip.labels[j] < 0 ? W(0) : term.slope;
        sum += kSumScale<W> * losses[j];
      }
      if (!Plain && !op.reduced) strip.store(op.loss.as<W>() + plane, losses);
      if (op.grad) strip.store(op.grad.as<T>() + plane, grads);
    });
  }
  if (op.reduced) total.add(op, sum);
}

// What a member knows of a row.
template <class W>
struct RowPart {
  ExpSum<W> others;
  // 0 in every member but the one that has the label's class.
  W labelLogit = 0;

  WS_DEVICE RowPart operator+(RowPart other) const { return {others + other.others, labelLogit + other.labelLogit}; }
};

template <class T, bool Packed>
__global__ void __launch_bounds__(kThreads) softmaxFocalPlanes(SoftmaxFocal op, Tiling tiling, GridTotal total) {
  awaitEarlierKernels();
  using W = Wide<T>;
  constexpr int N = kStripRows<T>;
  using Unit = Pack<T, N>;
  const Team<kThreads> team(tiling.teamShift, true);
  const auto slotOf = [&](int column) {
    return reinterpret_cast<uint2*>(dynamicShared()) + (column >> tiling.teamShift) * kThreads + threadIdx.x;
  };
  const auto forEachCached = [&](auto visit) {
#pragma unroll 4
    for (int column = team.member; column < int(op.classes); column += team.size) {
      W values[N];
      Unit::load(reinterpret_cast<const T*>(slotOf(column))).widen(values);
      visit(column, values);
    }
  };
  const W gradFactor = op.gradFactor<W>();
  W sum = 0;
  for (int64_t tile = blockIdx.x; tile < tiling.tiles; tile += gridDim.x) {
    Strip<T, Packed> strip(op, tiling, team, tile);
    if constexpr (Packed) {
      for (int column = team.member; column < int(op.classes); column += team.size)
        __pipeline_memcpy_async(slotOf(column), op.logits.as<T>() + strip.starts[0] + column * op.inner, kStripBytes);
    } else {
      strip.forEachClass(op, team, [&](int column, const Unit& unit) { *slotOf(column) = bitCast<uint2>(unit); });
    }
    strip.readLabels(op);
    finishStaging();

    // The label's logit is taken out and -∞ left in its place, which keeps a test for it out of the sums. The compiler
    // takes a unit and an element for different memory, so it is kept from moving them past each other.
    RowPart<W> parts[N];
    asm volatile("" ::: "memory");
#pragma unroll
    for (int j = 0; j < N; ++j) {
      if (strip.labels[j] < 0 || (strip.labels[j] & (team.size - 1)) != team.member) continue;
      T& cached = reinterpret_cast<T*>(slotOf(strip.labels[j]))[j];
      parts[j].labelLogit = convert<W>(cached);
      cached = convert<T>(-INFINITY);
    }
    asm volatile("" ::: "memory");
    forEachCached([&](int, const W(&values)[N]) {
#pragma unroll
      for (int j = 0; j < N; ++j) parts[j].others.max = fmax(parts[j].others.max, values[j]);
    });
    forEachCached([&](int, const W(&values)[N]) {
#pragma unroll
      for (int j = 0; j < N; ++j) parts[j].others.sum += fast::exp(values[j] - parts[j].others.max);
    });

    SoftmaxRow<W> solved[N] = {};
    W largest[N];
#pragma unroll
    for (int j = 0; j < N; ++j) {
      const RowPart<W> row = team.sum(parts[j]);
      largest[j] = fmax(row.others.max, row.labelLogit);
      if (strip.labels[j] >= 0)
        solved[j] = op.solveRow<W>(strip.rows[j], strip.labels[j], row.labelLogit, largest[j],
                                   row.others.relativeTo(largest[j]), gradFactor);
      if (team.member == 0) sum += kSumScale<W> * solved[j].loss;
      if (team.member == 0 && !op.reduced && strip.exists[j]) op.loss.as<W>()[strip.rows[j]] = solved[j].loss;
    }

    if (!op.grad) continue;
    forEachCached([&](int column, const W(&values)[N]) {
      W grads[N];
#pragma unroll
      for (int j = 0; j < N; ++j) {
        const W other = solved[j].other * fast::exp(values[j] - largest[j]);
        // An ignored row's `label` is 0.
        grads[j] = (column == strip.labels[j]) | (strip.labels[j] < 0) ? solved[j].label : other;
      }
      strip.store(op.grad.as<T>() + column * op.inner, grads);
    });
  }
  if (op.reduced) total.add(op, sum);
}

// Calls kernelFor(tag, packed) for the kernel to launch.
template <class Op, class KernelFor>
void launchStrips(Stream& stream, const Op& op, bool cachesLogits, KernelFor kernelFor) {
  dispatch(Floats{}, op.logits.dtype, [&](auto tag) {
    constexpr int N = kStripRows<WS_TYPE(tag)>;
    const int teamShift = shiftToSplit(op.classes, kClassesPerThread);
    const Tiling tiling{teamShift, divideUp(op.rows, (kThreads >> teamShift) * N), Divider<int64_t>(op.inner)};
    const GridTotal total(stream, cappedBlocks(stream, tiling.tiles, kBlocksPerMultiprocessor));
    const int sharedBytes = cachesLogits ? int(divideUp(op.classes, 1 << teamShift)) * kThreads * kStripBytes : 0;
    const bool packed = op.inner % N == 0 && isAligned(op.logits.data, kStripBytes) &&
                        isAligned(op.grad.data, kStripBytes) && (op.reduced || isAligned(op.loss.data));
    dispatchFlag(packed, [&](auto flag) {
      // A strip of one row is always packed.
      const auto kernel = kernelFor(tag, std::bool_constant < decltype(flag)::value || N == 1 > {});
      launch(stream, kernel, {total.blocks, kThreads, sharedBytes}, op, tiling, total);
    });
    if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
  });
}

}  // namespace

void launchOnPlanes(Stream& stream, const SigmoidFocal& op) {
  const bool plain = op.gamma.wide == 2 && op.reduced && !op.upstream;
  launchStrips(stream, op, false, [&](auto tag, auto packed) {
    constexpr bool kPacked = decltype(packed)::value;
    return plain ? sigmoidFocalPlanes<WS_TYPE(tag), kPacked, true> : sigmoidFocalPlanes<WS_TYPE(tag), kPacked, false>;
  });
}

bool launchOnPlanes(Stream& stream, const SoftmaxFocal& op) {
  if (op.classes > kClassesPerThread * kWarp || op.givenProbabilities) return false;
  launchStrips(stream, op, true,
               [](auto tag, auto packed) { return softmaxFocalPlanes<WS_TYPE(tag), decltype(packed)::value>; });
  return true;
}

}  // namespace warpstep::cuda
