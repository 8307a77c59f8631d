// cuBLAS is column-major, where the same memory reads as outᵀ = bᵀ aᵀ. Describing a product and choosing its algorithm
// cost more than launching it, so both are done once for each kind.
#include "core/ops/matmul.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#include "cuda/libraries/blas.h"
#include "cuda/runtime/stream.h"

namespace warpstep {
namespace cuda {
namespace {

constexpr uint64_t kMostWorkspaceBytes = 32 << 20;
constexpr size_t kMostPlans = 1024;
// cuBLAS puts the batches on a grid's z axis, which ends at 65535.
constexpr int64_t kMostBatches = 1 << 15;

using Owned = std::unique_ptr<void, Blas::Destroy*>;

template <class Create, class... Arguments>
Owned make(Create* create, Blas::Destroy* destroy, Arguments... arguments) {
  void* made = nullptr;
  Blas::load().check(create(&made, arguments...));
  return {made, destroy};
}

cudaDataType typeOf(DType dtype) {
  if (dtype == DType::Float64) return CUDA_R_64F;
  return dtype == DType::Float32 ? CUDA_R_32F : dtype == DType::Float16 ? CUDA_R_16F : CUDA_R_16BF;
}

template <class Value>
void set(Blas::SetAttribute* setter, const Owned& target, int attribute, Value value) {
  Blas::load().check(setter(target.get(), attribute, &value, sizeof value));
}

// No more than 16, so that the algorithm, and with it the rounding, does not depend on where an allocation lands.
uint32_t alignmentOf(const Matrix& matrix) {
  return 1u << __builtin_ctzl(reinterpret_cast<uintptr_t>(matrix.data) | matrix.batchStride * sizeOf(matrix.dtype) |
                              16);
}

// cuBLAS has no setting for the bias's alignment, and takes it to be the result's.
uint32_t resultAlignment(const Matmul& op) { return std::min(alignmentOf(op.result()), alignmentOf({op.bias, false})); }

Owned layoutOf(const Blas& blas, const Matrix& matrix, int64_t batches, int64_t rows, int64_t columns) {
  const int64_t leading = matrix.leadingFor(rows, columns);
  if (matrix.transposed) std::swap(rows, columns);
  Owned layout = make(blas.createLayout, blas.destroyLayout, typeOf(matrix.dtype), columns, rows, leading);
  if (batches > 1) {
    set(blas.setLayout, layout, Blas::kBatchCount, int32_t(batches));
    set(blas.setLayout, layout, Blas::kBatchStride, matrix.batchStride);
  }
  return layout;
}

// One for each GPU, shared by all threads, which cuBLASLt allows. They are never destroyed, because cublasLtDestroy
// synchronizes the device, and that would invalidate another thread's capture.
void* handleFor(int device) {
  static std::mutex mutex;
  static auto& handles = *new std::map<int, void*>;
  std::lock_guard lock(mutex);
  void*& handle = handles[device];
  if (!handle) handle = make(Blas::load().create, nullptr).release();
  return handle;
}

struct Plan {
  Owned operation, first, second, result;
  Blas::Choice choice{};

  Plan(const Blas& blas, void* handle, const Matmul& op)
      : operation(make(blas.createOperation, blas.destroyOperation,
                       op.a.dtype == DType::Float64 ? Blas::kCompute64F : Blas::kCompute32F,
                       typeOf(wideOf(op.a.dtype)))),
        first(layoutOf(blas, op.b, op.batches, op.k, op.n)),
        second(layoutOf(blas, op.a, op.batches, op.m, op.k)),
        result(layoutOf(blas, op.result(), op.batches, op.m, op.n)) {
    set(blas.setOperation, operation, Blas::kTransposeA, int32_t(op.b.transposed));
    set(blas.setOperation, operation, Blas::kTransposeB, int32_t(op.a.transposed));
    if (op.bias) {
      set(blas.setOperation, operation, Blas::kEpilogue, Blas::kAddBias);
      set(blas.setOperation, operation, Blas::kBiasPointer, op.bias.data);
    }
    const Owned preference = make(blas.createPreference, blas.destroyPreference);
    set(blas.setPreference, preference, Blas::kMaxWorkspaceBytes, kMostWorkspaceBytes);
    // The other schemes add partial sums in the output's precision.
    set(blas.setPreference, preference, Blas::kReductionSchemes, Blas::kReduceInComputeType);
    set(blas.setPreference, preference, Blas::kAlignmentA, alignmentOf(op.b));
    set(blas.setPreference, preference, Blas::kAlignmentB, alignmentOf(op.a));
    set(blas.setPreference, preference, Blas::kAlignmentC, resultAlignment(op));
    set(blas.setPreference, preference, Blas::kAlignmentD, resultAlignment(op));
    int found = 0;
    blas.check(blas.choose(handle, operation.get(), first.get(), second.get(), result.get(), result.get(),
                           preference.get(), 1, &choice, &found));
    if (found == 0) throw Error("ERR_CUDA", "matmul: cuBLAS has no algorithm for these dtypes and sizes on this GPU");
  }
};

class Planner {
 public:
  explicit Planner(int device) : handle_(handleFor(device)) {}

  void multiply(Stream& stream, const Matmul& op) {
    const Plan& plan = planFor(op);
    if (op.bias) set(blas_.setOperation, plan.operation, Blas::kBiasPointer, op.bias.data);
    const double doubles[] = {1, op.accumulate ? 1.0 : 0.0};
    const float floats[] = {1, op.accumulate ? 1.f : 0.f};
    const auto factor = [&](int i) {
      return op.a.dtype == DType::Float64 ? static_cast<const void*>(doubles + i) : floats + i;
    };
    const size_t workspaceBytes = plan.choice.workspaceBytes;
    blas_.check(blas_.multiply(handle_, plan.operation.get(), factor(0), op.b.data, plan.first.get(), op.a.data,
                               plan.second.get(), factor(1), op.out.data, plan.result.get(), op.out.data,
                               plan.result.get(), plan.choice.algorithm, stream.scratch<char>(workspaceBytes),
                               workspaceBytes, stream.handle()));
  }

 private:
  using Kind = std::array<int64_t, 18>;

  const Plan& planFor(const Matmul& op) {
    // clang-format off
    const Kind kind{op.m, op.n, op.k, op.batches, int(op.a.dtype), int(op.out.dtype),
                    op.a.transposed, op.a.leading, op.a.batchStride, alignmentOf(op.a),
                    op.b.transposed, op.b.leading, op.b.batchStride, alignmentOf(op.b),
                    bool(op.bias), op.outLeading, op.outBatchStride, resultAlignment(op)};
    // clang-format on
    if (plans_.size() > kMostPlans) plans_.clear();
    return plans_.try_emplace(kind, blas_, handle_, op).first->second;
  }

  const Blas& blas_ = Blas::load();
  void* const handle_;
  std::map<Kind, Plan> plans_;
};

}  // namespace

int blasVersion() { return int(Blas::load().getVersion()); }

}  // namespace cuda

void Matmul::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (small) return multiplySmallMatrices(stream, *this);
  auto& planner = stream.gpu().blas;
  if (!planner) planner = std::make_shared<Planner>(stream.device().index());
  for (int64_t first = 0; first < batches; first += kMostBatches)
    static_cast<Planner*>(planner.get())->multiply(stream, part(first, std::min(kMostBatches, batches - first)));
}

}  // namespace warpstep
