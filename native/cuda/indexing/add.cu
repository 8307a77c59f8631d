// Adds rows at indices without floating-point atomics. Once sorted, each row's terms are one run, in the order of their
// positions. A run is a task, which one thread for each pack of columns sums. So that a row with thousands of terms
// does not hold the rest up, a long run is split into a task for each chunk of the sorted terms that starts within it,
// and a warp for each pack of columns then adds those partial sums. Packs are cut so that they are aligned in the
// output.
#include "cuda/indexing/sort.h"
#include "cuda/kernel/cover.cuh"
#include "cuda/kernel/divider.cuh"
#include "cuda/kernel/reduce.cuh"

namespace warpstep::cuda {
namespace {

// How many loads a thread has in flight.
constexpr int kBatch = 4;

struct alignas(kPackBytes) Task {
  static constexpr uint32_t kIdle = UINT32_MAX;
  uint32_t row, begin, end;
  // In the first task of a long run, how many it has. Otherwise 0.
  uint32_t pieces;
  // Of the first terms, which saves the threads that sum them a trip to memory.
  uint32_t positions[kBatch];
};

struct Plan {
  IndexAdd op;
  const Term* terms;
  // One for each chunk, and then one for each row, or with far more rows than terms, for each term.
  Task* tasks;
  int64_t chunks, taskCount;
  bool byRow;
  uint32_t chunkLength, longestWholeRun;
  // [chunks, packs] packs of the wide type.
  void* partialSums;
  Divider<int64_t> packsPerRow;
  // Of x.
  uint64_t rowBytes;
  // How many elements into a pack the output starts.
  uint32_t firstLead;

  struct Run {
    uint32_t begin, end;
  };
  // Searches for both ends at once, four ways at each step, since the time goes into waiting for loads.
  WS_DEVICE Run runOf(uint32_t row) const {
    const uint32_t count = uint32_t(op.count);
    const auto rowBefore = [&](uint32_t place) { return place <= count ? terms[place - 1].row : UINT32_MAX; };
    Run run{0, 0};
    for (uint32_t step = 1u << ((31 - __clz(count)) & ~1); step > 0; step /= 4) {
      uint32_t beforeBegin[3], beforeEnd[3];
#pragma unroll
      for (int i = 0; i < 3; ++i)
        beforeBegin[i] = rowBefore(run.begin + (i + 1) * step), beforeEnd[i] = rowBefore(run.end + (i + 1) * step);
#pragma unroll
      for (int i = 0; i < 3; ++i)
        run.begin += beforeBegin[i] < row ? step : 0, run.end += beforeEnd[i] <= row ? step : 0;
    }
    return run;
  }

  WS_DEVICE Task chunkTask(uint32_t chunk) const {
    const uint32_t row = terms[chunk * chunkLength].row;
    const Run run = runOf(row);
    const uint32_t length = run.end - run.begin;
    if (row == op.rows || length <= longestWholeRun) return {Task::kIdle};
    const uint32_t firstChunk = (run.begin + chunkLength - 1) / chunkLength, piece = chunk - firstChunk;
    const uint32_t pieces = (run.end - 1) / chunkLength + 1 - firstChunk;
    const auto startOf = [&](uint32_t at) { return run.begin + at * (length / pieces) + min(at, length % pieces); };
    return {row, startOf(piece), startOf(piece + 1), piece == 0 ? pieces : 0};
  }

  WS_DEVICE Task wholeRunTask(uint32_t index) const {
    const uint32_t row = byRow ? index : terms[index].row;
    if (!byRow && (row == op.rows || (index > 0 && terms[index - 1].row == row))) return {Task::kIdle};
    const Run run = runOf(row);
    if (run.end - run.begin > longestWholeRun || (op.accumulate && run.begin == run.end)) return {Task::kIdle};
    return {row, run.begin, run.end};
  }
};

__global__ void __launch_bounds__(kBlock) planTasks(Plan plan) {
  awaitEarlierKernels();
  const int64_t index = int64_t(blockIdx.x) * kBlock + threadIdx.x;
  if (index >= plan.taskCount) return;
  Task task = index < plan.chunks ? plan.chunkTask(uint32_t(index)) : plan.wholeRunTask(uint32_t(index - plan.chunks));
#pragma unroll
  for (int i = 0; i < kBatch; ++i) {
    if (task.begin + i < task.end) task.positions[i] = plan.terms[task.begin + i].position;
  }
  plan.tasks[index] = task;
}

// One pack of one row of the output.
template <class T, bool Aligned>
struct Target {
  using W = Wide<T>;
  static constexpr int V = kPackLength<T>;
  const Plan& plan;
  uint32_t row;
  int64_t pack, firstColumn;
  // None if the row's packs end before this one.
  int count = V;

  WS_DEVICE Target(const Plan& plan, uint32_t row, int64_t pack)
      : plan(plan), row(row), pack(pack), firstColumn(pack * V) {
    if (Aligned) return;
    const int lead = (plan.firstLead + row * uint32_t(plan.op.rowLength)) % V, skipped = pack == 0 ? lead : 0;
    firstColumn += skipped - lead;
    count = int(min(plan.op.rowLength - firstColumn, int64_t(V - skipped)));
  }

  WS_DEVICE W* partialSum(int64_t chunk) const {
    return static_cast<W*>(plan.partialSums) + (chunk * plan.packsPerRow.divisor + pack) * V;
  }

  WS_DEVICE void store(W (&sums)[V]) const {
    const auto storeIn = [&](auto* out) {
      using Out = std::decay_t<decltype(*out)>;
      out += row * plan.op.rowLength + firstColumn;
      if (plan.op.accumulate) {
        const auto earlier = Pack<Out, V>::load(out, count == V ? V : 0);
#pragma unroll
        for (int j = 0; j < V; ++j) {
          if (j < count) sums[j] += convert<W>(count == V ? earlier[j] : out[j]);
        }
      }
      Pack<Out, V>::of(sums).template store<Aligned>(out, count);
    };
    if (kIsNarrowFloat<T> && plan.op.out.dtype == dtypeOf<T>())
      storeIn(plan.op.out.as<T>());
    else
      storeIn(plan.op.out.as<W>());
  }
};

template <class T, bool Aligned>
__global__ void __launch_bounds__(kBlock, blocksAtOnce(4, kBlock)) sumTasks(Plan plan) {
  awaitEarlierKernels();
  constexpr int V = kPackLength<T>;
  const auto [index, pack] = plan.packsPerRow(int64_t(blockIdx.x) * blockDim.x + threadIdx.x);
  if (index >= plan.taskCount) return;
  Task task = plan.tasks[index];
  const Target<T, Aligned> target(plan, task.row, pack);
  if (task.row == Task::kIdle || target.count <= 0) return;
  const char* x = plan.op.x.as<char>() + target.firstColumn * sizeof(T);

  Wide<T> sums[V] = {};
  const Term* next = plan.terms + task.begin + kBatch;
#pragma unroll 1
  for (int left = task.end - task.begin; left > 0; left -= kBatch, next += kBatch) {
    std::conditional_t<Aligned, Pack<T>, Cover> loaded[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const auto* from = reinterpret_cast<const T*>(x + task.positions[i] * plan.rowBytes);
      if (kBatch + i < left) task.positions[i] = next[i].position;
      if constexpr (Aligned)
        loaded[i] = Pack<T>::load(from, i < left ? V : 0);
      else
        loaded[i].load(from, i < left, 0, target.count * sizeof(T));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (!Aligned && i == left) break;
      Pack<T> terms;
      if constexpr (Aligned)
        terms = loaded[i];
      else
        terms = loaded[i].template pack<T>();
#pragma unroll
      for (int j = 0; j < V; ++j) sums[j] += convert<Wide<T>>(terms[j]);
    }
  }
  if (index < plan.chunks)
    Pack<Wide<T>, V>::of(sums).store(target.partialSum(index));
  else
    target.store(sums);
}

// A warp finishes one pack of the long runs that start in 32 chunks.
template <class T, bool Aligned>
__global__ void __launch_bounds__(kBlock) sumPieces(Plan plan) {
  awaitEarlierKernels();
  using W = Wide<T>;
  constexpr int V = kPackLength<T>;
  const int lane = threadIdx.x % kWarp;
  const auto [group, pack] = plan.packsPerRow((int64_t(blockIdx.x) * kBlock + threadIdx.x) / kWarp);
  const int64_t firstChunk = group * kWarp;
  uint32_t ownRow = 0, ownPieces = 0;
  if (firstChunk + lane < plan.chunks)
    ownRow = plan.tasks[firstChunk + lane].row, ownPieces = plan.tasks[firstChunk + lane].pieces;

  for (unsigned heads = __ballot_sync(kAllLanes, ownPieces > 0); heads != 0; heads &= heads - 1) {
    const int head = __ffs(heads) - 1;
    const uint32_t pieces = __shfl_sync(kAllLanes, ownPieces, head);
    const Target<T, Aligned> target(plan, __shfl_sync(kAllLanes, ownRow, head), pack);
    // In float64, since there is no limit to how many a lane adds.
    double totals[V] = {};
#pragma unroll 1
    for (uint32_t piece = lane; piece < pieces; piece += kBatch * kWarp) {
      Pack<W, V> partials[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t at = piece + i * kWarp;
        partials[i] = Pack<W, V>::load(target.partialSum(firstChunk + head + at), at < pieces ? V : 0);
      }
#pragma unroll
      for (int j = 0; j < V; ++j) {
        W sum = partials[0][j];
#pragma unroll
        for (int i = 1; i < kBatch; ++i) sum += partials[i][j];
        totals[j] += sum;
      }
    }
    W sums[V];
#pragma unroll
    for (int j = 0; j < V; ++j) sums[j] = reduceLanes(W(totals[j]));
    if (lane == 0) target.store(sums);
  }
}

template <class T>
void launchIndexAdd(Stream& stream, const IndexAdd& op) {
  constexpr int V = kPackLength<T>;
  const bool aligned = op.rowLength % V == 0 && isAligned(op.x.data) && isAligned(op.out.data);
  const int64_t packs = divideUp(op.rowLength + (aligned ? 0 : V - 1), V);
  // Chunks are as long as leaves a large card enough threads. The order of the sums depends on nothing but the sizes.
  constexpr int64_t kThreadsWanted = 1 << 18;
  const int chunkLength = powerOfTwoAtLeast(op.count * op.rowLength / V / kThreadsWanted, 16, 64);

  Plan plan{op};
  plan.byRow = op.rows <= 2 * op.count;
  plan.chunkLength = chunkLength;
  plan.longestWholeRun = 2 * chunkLength;
  plan.chunks = op.count > plan.longestWholeRun ? divideUp(op.count, chunkLength) : 0;
  plan.taskCount = plan.chunks + (plan.byRow ? op.rows : op.count);
  plan.packsPerRow = Divider<int64_t>(packs);
  plan.rowBytes = op.rowLength * sizeof(T);
  plan.firstLead = reinterpret_cast<uintptr_t>(op.out.data) / sizeOf(op.out.dtype) % V;
  if (!plan.byRow && !op.accumulate) op.clearing().runOnCuda(stream);
  if (op.count == 0) return;

  const int64_t taskBytes = plan.taskCount * sizeof(Task), sumBytes = plan.chunks * packs * V * sizeof(Wide<T>);
  char* scratch = stream.scratch<char>(taskBytes + sumBytes + sortScratchBytes(op.count));
  plan.tasks = reinterpret_cast<Task*>(scratch);
  plan.partialSums = scratch + taskBytes;
  plan.terms = sortTerms(stream, op, scratch + taskBytes + sumBytes);
  launch(stream, planTasks, {divideUp(plan.taskCount, kBlock)}, plan);
  // A small block waits less for its longest task, but with most tasks empty, starting so many blocks takes longer.
  const int threads = op.count < op.rows ? kBlock : kBlock / 2;
  launch(stream, aligned ? sumTasks<T, true> : sumTasks<T, false>, {divideUp(plan.taskCount * packs, threads), threads},
         plan);
  launch(stream, aligned ? sumPieces<T, true> : sumPieces<T, false>,
         {divideUp(divideUp(plan.chunks, kWarp) * packs, kBlock / kWarp)}, plan);
}

}  // namespace
}  // namespace warpstep::cuda

void warpstep::IndexAdd::runOnCuda(cuda::Stream& stream) const {
  dispatch(Floats{}, x.dtype, [&](auto tag) { cuda::launchIndexAdd<WS_TYPE(tag)>(stream, *this); });
}
