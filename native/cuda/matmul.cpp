// cuBLAS is column-major, where the same memory reads as outᵀ = bᵀ aᵀ. Describing a product and choosing its algorithm
// cost more than launching it, so both are done once for each kind.
#include "core/ops/matmul.h"

#include <algorithm>
#include <array>
#include <map>

#include "cuda/libraries/blas.h"
#include "cuda/runtime/stream.h"

namespace warpstep {
namespace cuda {
namespace {

constexpr uint64_t kMostWorkspaceBytes = 32 << 20;
constexpr size_t kMostPlans = 1024;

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

// No more than 16, so that the algorithm, and with it the rounding, does not depend on where an allocation lands.
uint32_t alignmentOf(Dense matrix) { return 1u << __builtin_ctzl(reinterpret_cast<uintptr_t>(matrix.data) | 16); }

Owned layoutOf(const Blas& blas, const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.transposed) std::swap(rows, columns);
  return make(blas.createLayout, blas.destroyLayout, typeOf(matrix.dtype), columns, rows, columns);
}

struct Plan {
  Owned operation, first, second, result;
  Blas::Choice choice{};

  Plan(const Blas& blas, void* handle, const Matmul& op)
      : operation(make(blas.createOperation, blas.destroyOperation,
                       op.a.dtype == DType::Float64 ? Blas::kCompute64F : Blas::kCompute32F,
                       typeOf(wideOf(op.a.dtype)))),
        first(layoutOf(blas, op.b, op.k, op.n)),
        second(layoutOf(blas, op.a, op.m, op.k)),
        result(layoutOf(blas, {op.out, false}, op.m, op.n)) {
    const auto set = [&](Blas::SetAttribute* setter, const Owned& target, int attribute, auto value) {
      blas.check(setter(target.get(), attribute, &value, sizeof value));
    };
    set(blas.setOperation, operation, Blas::kTransposeA, int32_t(op.b.transposed));
    set(blas.setOperation, operation, Blas::kTransposeB, int32_t(op.a.transposed));
    const Owned preference = make(blas.createPreference, blas.destroyPreference);
    set(blas.setPreference, preference, Blas::kMaxWorkspaceBytes, kMostWorkspaceBytes);
    // The other schemes add partial sums in the output's precision.
    set(blas.setPreference, preference, Blas::kReductionSchemes, Blas::kReduceInComputeType);
    set(blas.setPreference, preference, Blas::kAlignmentA, alignmentOf(op.b));
    set(blas.setPreference, preference, Blas::kAlignmentB, alignmentOf(op.a));
    set(blas.setPreference, preference, Blas::kAlignmentC, alignmentOf(op.out));
    set(blas.setPreference, preference, Blas::kAlignmentD, alignmentOf(op.out));
    int found = 0;
    blas.check(blas.choose(handle, operation.get(), first.get(), second.get(), result.get(), result.get(),
                           preference.get(), 1, &choice, &found));
    if (found == 0) throw Error("ERR_CUDA", "matmul: cuBLAS has no algorithm for these dtypes and sizes on this GPU");
  }
};

class Planner {
 public:
  const Blas& blas = Blas::load();
  const Owned handle = make(blas.create, blas.destroy);

  const Plan& planFor(const Matmul& op) {
    const Kind kind{op.m,
                    op.n,
                    op.k,
                    int(op.a.dtype),
                    int(op.out.dtype),
                    op.a.transposed,
                    op.b.transposed,
                    alignmentOf(op.a),
                    alignmentOf(op.b),
                    alignmentOf(op.out)};
    if (plans_.size() > kMostPlans) plans_.clear();
    return plans_.try_emplace(kind, blas, handle.get(), op).first->second;
  }

 private:
  using Kind = std::array<int64_t, 10>;
  std::map<Kind, Plan> plans_;
};

}  // namespace

int blasVersion() { return int(Blas::load().getVersion()); }

}  // namespace cuda

void Matmul::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  auto& state = stream.gpu().blas;
  if (!state) state = std::make_shared<Planner>();
  auto& planner = *static_cast<Planner*>(state.get());
  const Plan& plan = planner.planFor(*this);
  const double doubles[] = {1, accumulate ? 1.0 : 0.0};
  const float floats[] = {1, accumulate ? 1.f : 0.f};
  const auto factor = [&](int i) {
    return a.dtype == DType::Float64 ? static_cast<const void*>(doubles + i) : floats + i;
  };
  const size_t workspaceBytes = plan.choice.workspaceBytes;
  planner.blas.check(planner.blas.multiply(planner.handle.get(), plan.operation.get(), factor(0), b.data,
                                           plan.first.get(), a.data, plan.second.get(), factor(1), out.data,
                                           plan.result.get(), out.data, plan.result.get(), plan.choice.algorithm,
                                           stream.scratch<char>(workspaceBytes), workspaceBytes, stream.handle()));
}

}  // namespace warpstep
