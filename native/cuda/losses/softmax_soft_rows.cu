// The softmax loss on rows of neighbouring classes, against soft targets, or labels that are smoothed and weighted.
//
// A team shares each row: a group of lanes, a block, or a cluster whose blocks take a piece each. It stages the logits
// and targets in shared memory, or has them brought into L2 if they do not fit, and its members take packs in turn.
// The packs that hold the largest logit and the label, and the elements at the edges, are taken a class at a time, so
// the loops over packs test for none of them.
#include "core/ops/soft_targets.h"
#include "cuda/kernel/total.cuh"
#include "cuda/losses/powers.cuh"
#include "cuda/losses/row_pieces.cuh"
#include "cuda/losses/row_tiles.cuh"
#include "cuda/losses/team.cuh"

namespace warpstep::cuda {
namespace {

constexpr int kThreadsOfGroups = 128, kMostThreads = 512;

struct Plan {
  RowSplit split;
  int teamShift, targetBytes;
  // The room in shared memory of a warp, or of a block that is one team; 0 if the row stays in global memory.
  int logitPacks, targetPacks;
  // The weights come before those.
  int weightPacks;
  // Whether the gradient replaces the staged logits, for the warp to store. Small teams would write parts of lines.
  bool stagesGradient;
};

// The threads of a block that share a row. More than a warp of them are the whole block.
struct RowTeam {
  int member, size, pieces;
  // The team's number in its warp.
  int index;

  WS_DEVICE void sync() const { size > kWarp ? __syncthreads() : __syncwarp(); }
  template <class Value>
  WS_DEVICE Value sumInBlock(Value value) const {
    return size > kWarp ? reduceBlock(value) : reduceLanes(value, size);
  }
  template <class Value>
  WS_DEVICE Value sum(Value value) const {
    return reduceCluster(sumInBlock(value), pieces);
  }
};

// The largest logit, and the first pack that has it, or -1 for an edge.
struct Top {
  float logit;
  int pack;

  WS_DEVICE Top operator+(Top other) const {
    return other.logit > logit || (other.logit == logit && other.pack < pack) ? other : *this;
  }
};

// How a row is read. All ways but the first need it staged, with packs that are aligned in every array at once.
enum class Reading {
  // Any narrow float dtypes and alignments, from shared or global memory.
  Any,
  // Targets of the logits' dtype, and no weights.
  Targets,
  // Smoothed labels and float32 weights. Those are staged too, or their loads would queue behind the logits'.
  WeightedLabels,
};

// N elements of an array as floats. If they are Aligned, the array's dtype is Usual.
template <class Usual, bool Aligned, int N>
WS_DEVICE void readFloats(const void* array, DType dtype, int first, float (&values)[N]) {
  if constexpr (Aligned) {
    Pack<Usual, N>::load(static_cast<const Usual*>(array) + first).widen(values);
  } else {
    withElementType(NarrowFloats{}, dtype, [&](auto zero) {
      // Floats beside 16-bit logits come in two halves.
      using Element = decltype(zero);
      constexpr int kPart = std::min(N, kPackLength<Element>);
#pragma unroll
      for (int at = 0; at < N; at += kPart) {
        const auto part = Pack<Element, kPart>::template load<false>(static_cast<const Element*>(array) + first + at);
#pragma unroll
        for (int j = 0; j < kPart; ++j) values[at + j] = convert<float>(part[j]);
      }
    });
  }
}

// A team's piece of a row, as SoftTargetRow reads it.
template <class T, Reading How, bool MayBeSmoothed>
class StagedClasses {
 public:
  static constexpr bool kMayBeProbabilities = false;
  const RowTeam team;
  const int64_t row;

  // The team's warp or block takes `rows` neighbouring rows. A team past them has no classes, and only takes part in
  // the barriers and sums.
  WS_DEVICE StagedClasses(const SoftmaxFocal& op, const Plan& plan, const RowTeam& team, int64_t firstRow, int rows)
      : team(team),
        row(firstRow + min(team.index, rows - 1)),
        op_(op),
        firstClass_(plan.split.firstClass()),
        count_(team.index < rows ? plan.split.ownClasses(op) : 0),
        grad_(op.gradOf<T>(row * op.classes + firstClass_, row)),
        stagesGradient_(plan.stagesGradient),
        cut_(!kAligned && op.grad && !stagesGradient_ ? grad_ : op.logitsOf<T>(row * op.classes + firstClass_, row),
             count_) {
    const int length = plan.split.ownClasses(op), own = min(team.index, rows - 1) * length;
    uint4* const room = dynamicShared() + plan.weightPacks +
                        (team.size > kWarp ? 0 : threadIdx.x / kWarp) * (plan.logitPacks + plan.targetPacks);
    const auto fetch = [&](const void* array, int size, uint4* packs) {
      const char* from = static_cast<const char*>(array);
      if (!kAligned && plan.logitPacks == 0) {
        for (int64_t at = team.member * kSectorBytes; at < int64_t(length) * size; at += team.size * kSectorBytes)
          prefetchToL2(from + at);
        return from;
      }
      if (team.size > kWarp)
        startStaging(packs, from, length * size, team.member, team.size);
      else
        startCopying<kWarp, 4>(inPhaseWith(from, packs), from, rows * length * size, threadIdx.x % kWarp);
      return static_cast<const char*>(inPhaseWith(from, packs)) + own * size;
    };
    const int64_t start = firstRow * op.classes + firstClass_;
    logits_ = reinterpret_cast<const T*>(fetch(op.logitsOf<T>(start, firstRow), sizeof(T), room));
    if (stagesGradient_) grad_ = const_cast<T*>(logits_);
    const int targetBytes = kAligned ? sizeof(T) : plan.targetBytes;
    if (hasTargets())
      targets_ = fetch(op.targets.as<char>() + start * targetBytes, targetBytes, room + plan.logitPacks);
    const int32_t label = hasTargets() ? INT32_MAX : op.labelOf(row);
    ignored_ = label < 0, labelColumn_ = label - firstClass_;
    finishStaging();
    team.sync();
  }

  WS_DEVICE bool isIgnored() const { return ignored_; }
  WS_DEVICE bool leads() const { return count_ > 0 && team.member == 0 && firstClass_ == 0; }

  // Comes first, since it chooses the packs that are taken a class at a time.
  WS_DEVICE float findLargest() {
    Top top{-INFINITY, -1};
#pragma unroll 1
    for (int edge = team.member; edge < cut_.edges; edge += team.size)
      top.logit = fmaxf(top.logit, convert<float>(logits_[cut_.edgeColumn(edge)]));
#pragma unroll 1
    for (int pack = team.member; pack < cut_.packs; pack += team.size) {
      const float largest = largestIn(logitsAt(pack));
      if (largest > top.logit) top = {largest, pack};
    }
    top = team.sumInBlock(top);
    const int labelPack = cut_.packOf(labelColumn_);
    const unsigned topPack = top.pack, second = hasTargets() || top.pack == labelPack ? kNone : labelPack;
    apart_[0] = min(topPack, second), apart_[1] = max(topPack, second);
    return reduceCluster(top.logit, team.pieces, Maximum{});
  }

  // An ignored row is summed like any other, and its sums go unused.
  template <bool WithTargets, class Visit>
  WS_DEVICE void forEach(Visit visit) const {
    walk<WithTargets>([&](int, float x, float target) { visit(x, target, true); },
                      [&](int, const float(&x)[N], const float(&targets)[N]) {
#pragma unroll
                        for (int j = 0; j < N; ++j) visit(x[j], targets[j], false);
                      });
  }

  // A member reads only the logits that it overwrites, so the gradient may go in their place.
  template <class GradientOf>
  WS_DEVICE void writeGradient(GradientOf gradientOf) const {
    walk<true>([&](int column, float x,
                   float target) { grad_[column] = convert<T>(ignored_ ? 0.f : gradientOf(x, target, true)); },
               [&](int pack, const float(&x)[N], const float(&targets)[N]) {
                 float grads[N];
#pragma unroll
                 for (int j = 0; j < N; ++j) grads[j] = gradientOf(x[j], targets[j], false);
                 const Pack<T> computed = Pack<T>::of(grads), packed = ignored_ ? Pack<T>{} : computed;
                 if (stagesGradient_)
                   packed.storeShared(grad_ + cut_.head + pack * N);
                 else
                   packed.store(grad_ + cut_.head + pack * N);
               });
  }

  // The whole warp calls it, once its teams have staged the gradients of their `rows` rows.
  WS_DEVICE void storeStagedGradient(int64_t firstRow, int rows) const {
    const int classes = int(op_.classes);
    __syncwarp();
    storeTile(op_.grad.as<T>() + firstRow * classes, logits_ - int(row - firstRow) * classes, rows * classes,
              threadIdx.x % kWarp);
  }

 private:
  static constexpr int N = kPackLength<T>, kSectorBytes = 32;
  static constexpr unsigned kNone = UINT32_MAX;
  static constexpr bool kAligned = How != Reading::Any;

  WS_DEVICE bool hasTargets() const { return How == Reading::Targets || (How == Reading::Any && op_.targets); }
  WS_DEVICE bool hasWeights() const {
    return How == Reading::WeightedLabels || (How == Reading::Any && op_.weights.values);
  }

  WS_DEVICE Dense ownWeights() const {
    return kAligned ? Dense{dynamicShared(), DType::Float32} : op_.weights.values.from(firstClass_);
  }

  WS_DEVICE Pack<T> logitsAt(int pack) const {
    return Pack<T>::template load<kAligned>(logits_ + cut_.head + pack * N);
  }

  WS_DEVICE float targetAt(int column) const {
    const Dense weights = ownWeights();
    const float own = hasTargets()
                          ? NarrowFloats::load<float>(targets_, kAligned ? dtypeOf<T>() : op_.targets.dtype, column)
                          : float(column == labelColumn_);
    const float weight = hasWeights() ? NarrowFloats::load<float>(weights.data, weights.dtype, column) : 1;
    return smoothed(op_, own) * weight;
  }

  // Calls onSingle(column, logit, target) and onPack(pack, logits, targets) for this member's share.
  template <bool WithTargets, class OnSingle, class OnPack>
  WS_DEVICE void walk(OnSingle onSingle, OnPack onPack) const {
    const int packsApart = (apart_[0] != kNone) + (apart_[1] != kNone);
#pragma unroll 1
    for (unsigned turn = team.member; turn < cut_.packs - packsApart; turn += team.size) {
      unsigned pack = turn + (turn >= apart_[0]);
      if (How != Reading::Targets) pack += pack >= apart_[1];
      float x[N], targets[N], weights[N];
      logitsAt(pack).widen(x);
      if (WithTargets && hasTargets()) {
        readFloats<T, kAligned>(targets_, op_.targets.dtype, cut_.head + pack * N, targets);
#pragma unroll
        for (float& target : targets) target = MayBeSmoothed ? smoothed(op_, target) : target;
      } else {
#pragma unroll
        for (float& target : targets) target = op_.evenShare.as<float>();
      }
      if (WithTargets && hasWeights()) {
        readFloats<float, kAligned>(ownWeights().data, ownWeights().dtype, cut_.head + pack * N, weights);
#pragma unroll
        for (int j = 0; j < N; ++j) targets[j] *= weights[j];
      }
      onPack(pack, x, targets);
    }
    const int inPacks = N * packsApart;
#pragma unroll 1
    for (int single = team.member; single < inPacks + cut_.edges; single += team.size) {
      const int column = single < inPacks ? cut_.head + (single < N ? apart_[0] : apart_[1] - 1) * N + single
                                          : cut_.edgeColumn(single - inPacks);
      onSingle(column, convert<float>(logits_[column]), WithTargets ? targetAt(column) : 0.f);
    }
  }

  const SoftmaxFocal& op_;
  const int firstClass_, count_;
  // These point at the piece's first class: in shared memory, if it is staged.
  const T* logits_;
  const char* targets_ = nullptr;
  T* grad_;
  const bool stagesGradient_;
  const PackCut<T> cut_;
  int labelColumn_;
  bool ignored_;
  // The packs that are taken a class at a time, in order, and then kNone.
  unsigned apart_[2];
};

template <class T, SoftLoss Loss, Reading How>
__global__ void __launch_bounds__(kMostThreads, 2) softmaxSoftRows(SoftmaxFocal op, Plan plan, GridTotal total) {
  awaitEarlierKernels();
  // Each warp, or a block that is one team, goes its own way through the rows.
  const int size = 1 << plan.teamShift, lane = threadIdx.x % kWarp;
  const int warp = size > kWarp ? 0 : __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  const int rowsAtOnce = max(kWarp >> plan.teamShift, 1), rowsPerBlock = blockDim.x >> plan.teamShift;
  const RowTeam team{int(threadIdx.x) & (size - 1), size, plan.split.pieces, lane >> plan.teamShift};
  if (How == Reading::WeightedLabels) {
    const float* weights = op.weights.values.as<float>() + plan.split.firstClass();
    startStaging(dynamicShared(), weights, plan.split.ownClasses(op) * sizeof(float), threadIdx.x, blockDim.x);
    finishStaging();
    __syncthreads();
  }
  const float gradFactor = op.gradFactor<float>();
  const int step = plan.split.clusters() * rowsPerBlock;
  float sum = 0;
  for (int64_t first = plan.split.cluster() * rowsPerBlock + warp * rowsAtOnce; first < op.rows; first += step) {
    const int rows = int(std::min<int64_t>(rowsAtOnce, op.rows - first));
    StagedClasses<T, How, Loss != SoftLoss::Squared> classes(op, plan, team, first, rows);
    sum +=
        kSumScale<float> * SoftTargetRow<T, float, Loss, decltype(classes)>(op, classes).solve(classes.row, gradFactor);
    if (plan.stagesGradient) classes.storeStagedGradient(first, rows);
    team.sync();  // before the next rows are staged over these
  }
  if (op.reduced) total.add(op, sum);
}

// Whether a pack that is aligned in the logits is aligned in every array, of the dtypes that a faster Reading names.
bool arePacksAligned(const SoftmaxFocal& op) {
  const int size = sizeOf(op.logits.dtype);
  const Dense weights = op.weights.values;
  if (op.grad && !isInPhaseWithLogits(op, op.grad, op.gradGap)) return false;
  if (op.targets) return !weights && op.targets.dtype == op.logits.dtype && isInPhaseWithLogits(op, op.targets, 0);
  return op.isCrossEntropy() && weights &&
         (weights.dtype == DType::Float32 && isAligned(weights.data) && isAligned(op.logits.data) &&
          (op.classes + op.logitGap) * size % kPackBytes == 0);
}

template <class T>
auto kernelFor(const SoftmaxFocal& op, bool aligned) {
  if (!op.isCrossEntropy()) {
    const bool squared = aligned && op.gamma.wide == 2 && op.targets && op.targetShare.wide == 1;
    return squared ? softmaxSoftRows<T, SoftLoss::Squared, Reading::Targets>
                   : softmaxSoftRows<T, SoftLoss::Focal, Reading::Any>;
  }
  constexpr SoftLoss kLoss = SoftLoss::CrossEntropy;
  if (!aligned) return softmaxSoftRows<T, kLoss, Reading::Any>;
  if (op.targets) return softmaxSoftRows<T, kLoss, Reading::Targets>;
  return softmaxSoftRows<T, kLoss, Reading::WeightedLabels>;
}

}  // namespace

bool launchOnSoftRows(Stream& stream, const SoftmaxFocal& op) {
  // Tuned on an H200.
  constexpr int kPieceBytes = 104 * 1024, kBytesPerThread = 256;
  // Blocks that stage the weights had better stay for several rounds.
  const int blocksPerMultiprocessor = op.weights.values ? 24 : 64;
  // An operand that is left out has the dtype float32.
  for (const Dense& operand : {op.logits, op.targets, op.weights.values}) {
    if (!NarrowFloats::has(operand.dtype)) return false;
  }
  const int logitBytes = sizeOf(op.logits.dtype), targetBytes = op.targets ? sizeOf(op.targets.dtype) : 0;
  if (op.inner > 1 || op.givenProbabilities || op.classes * logitBytes < kPackBytes) return false;

  const bool aligned = arePacksAligned(op);
  const int weightBytes = aligned && op.weights.values ? sizeof(float) : 0;
  const RowSplit split(stream, op, logitBytes + targetBytes + weightBytes, kPieceBytes);
  const int64_t pieceBytes = int64_t(split.length) * (logitBytes + targetBytes);
  // A cluster sums over whole blocks, and only rows without gaps can be staged several at once.
  const int smallestTeam = split.pieces > 1 ? 2 * kWarp : op.logitGap > 0 ? kWarp : 1;
  const int teamShift = std::max(shiftToSplit(pieceBytes, kBytesPerThread, kMostThreads), __builtin_ctz(smallestTeam));
  const int size = 1 << teamShift, threads = size > kWarp ? size : kThreadsOfGroups, teams = threads / size;
  const int rowsAtOnce = std::max(kWarp / size, 1);
  Plan plan{split, teamShift, targetBytes, 0, 0, 0, false};
  if (pieceBytes + int64_t(split.length) * weightBytes + 4 * kPackBytes <= mostDynamicSharedBytes(stream)) {
    plan.logitPacks = stagedPacks(rowsAtOnce * split.length * logitBytes);
    plan.targetPacks = stagedPacks(rowsAtOnce * split.length * targetBytes);
    plan.weightPacks = int(divideUp(split.length * weightBytes, kPackBytes));
    plan.stagesGradient = op.grad && size < kPacksPerLine;
  }
  const int sharedBytes = (plan.weightPacks + teams / rowsAtOnce * (plan.logitPacks + plan.targetPacks)) * kPackBytes;
  const GridTotal total(
      stream, split.pieces * cappedBlocks(stream, divideUp(op.rows, teams), blocksPerMultiprocessor / split.pieces));
  dispatch(NarrowFloats{}, op.logits.dtype, [&](auto tag) {
    const auto kernel = kernelFor<WS_TYPE(tag)>(op, plan.logitPacks > 0 && aligned);
    allowSharedBytes(stream, kernel, sharedBytes);
    launchClusters(stream, kernel, {total.blocks, threads, sharedBytes}, split.pieces, op, plan, total);
  });
  if (op.reduced) total.finish(stream, static_cast<const LossOutputs&>(op));
  return true;
}

}  // namespace warpstep::cuda
