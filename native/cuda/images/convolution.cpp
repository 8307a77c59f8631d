// Each kind of convolution runs on the first exact, deterministic engine that cuDNN's heuristics name. Timing engines
// would gain little, and a resumed run could then get another one, with other roundings.
#include <algorithm>
#include <map>
#include <mutex>

#include "cuda/images/cudnn_graph.h"
#include "cuda/images/winograd.h"
#include "cuda/runtime/stream.h"

namespace warpstep {
namespace cuda {
namespace {

using Attribute = Cudnn::Attribute;
using Kind = Cudnn::Kind;
using Type = Cudnn::Type;

constexpr size_t kMostPlans = 4096;
constexpr int64_t kMostNotes = 16, kModestWorkspaceBytes = 256 << 20;

struct Plan {
  Descriptor descriptor;
  int64_t workspaceBytes;
  // A graph may hold its kernel.
  bool captured = false;
};

bool isExact(const Descriptor& engine, DType dtype) {
  using Note = Cudnn::NumericalNote;
  const auto notes = engine.get<Note>(Attribute::EngineNumericalNotes, Type::NumericalNote, kMostNotes);
  return std::none_of(notes.begin(), notes.end(), [&](Note note) {
    // Tensor cores would round float32 to TF32. cuDNN's two transforms spread a NaN beyond its windows.
    return note == Note::Nondeterministic || note == Note::DownConvertInputs ||
           note == Note::ReducedPrecisionReduction || note == Note::Fft || note == Note::Winograd ||
           (note == Note::TensorCore && dtype == DType::Float32);
  });
}

bool needsCompiling(const Descriptor& engine) {
  const auto notes = engine.get<Cudnn::BehaviorNote>(Attribute::EngineBehaviorNotes, Type::BehaviorNote, kMostNotes);
  return std::count(notes.begin(), notes.end(), Cudnn::BehaviorNote::RuntimeCompilation) > 0;
}

std::optional<Plan> choosePlan(void* handle, const Convolution& op) {
  Descriptor graph = GraphBuilder(op).build(handle);
  if (!graph.tryFinalize()) return std::nullopt;
  const bool fused = op.bias || op.relu;
  // From cuDNN 9.10 on, the fast depthwise engines are compiled on first use, which is worth its second or two.
  const bool grouped = op.groups > 1;
  if (fused && grouped) return std::nullopt;
  // An engine that takes seconds to compile, or a huge workspace, is a last resort. A fused op has a better one, which
  // is not to fuse.
  for (const bool lastResort : {false, true}) {
    for (const auto mode : {Cudnn::HeuristicsMode::A, Cudnn::HeuristicsMode::Fallback}) {
      if (fused && (lastResort || mode == Cudnn::HeuristicsMode::Fallback)) continue;
      Descriptor heuristics(Kind::Heuristics);
      heuristics.set(Attribute::HeuristicsGraph, {graph}).set(Attribute::HeuristicsMode, Type::HeuristicsMode, mode);
      if (!heuristics.tryFinalize()) continue;
      const int64_t count = heuristics.countOf(Attribute::HeuristicsResults, Type::Descriptor);
      for (const Descriptor& config : heuristics.get(Attribute::HeuristicsResults, Kind::EngineConfig, count)) {
        const Descriptor engine = config.get(Attribute::ConfigEngine, Kind::Engine, 1).at(0);
        if (!isExact(engine, op.x.dtype) || (needsCompiling(engine) && !grouped && !lastResort)) continue;
        Descriptor plan(Kind::Plan);
        plan.set(Attribute::PlanHandle, Type::Handle, handle).set(Attribute::PlanConfig, {config});
        if (!plan.tryFinalize()) continue;
        const int64_t workspaceBytes = plan.get<int64_t>(Attribute::PlanWorkspaceBytes, Type::Int64, 1).at(0);
        if (workspaceBytes <= kModestWorkspaceBytes || lastResort) return Plan{plan, workspaceBytes};
      }
    }
  }
  return std::nullopt;
}

class Planner {
 public:
  Planner() { Cudnn::load().check(Cudnn::load().create(&handle_)); }

  void* handle() const { return handle_; }

  std::optional<Plan>& planFor(const Convolution& op) {
    const auto& [rows, columns] = std::pair(op.rows, op.columns);
    const Key key{op.batch,     op.inChannels,   op.outChannels,  op.groups,        rows.input,
                  rows.size,    rows.stride,     rows.padding,    rows.dilation,    columns.input,
                  columns.size, columns.stride,  columns.padding, columns.dilation, op.channelsLast,
                  int(op.pass), int(op.x.dtype), bool(op.bias),   op.relu};
    if (const auto found = plans_.find(key); found != plans_.end()) return found->second;
    if (++made_ % kMostPlans == 0) {
      for (auto each = plans_.begin(); each != plans_.end();)
        each = each->second && each->second->captured ? std::next(each) : plans_.erase(each);
    }
    return plans_.emplace(key, choosePlan(handle_, op)).first->second;
  }

 private:
  using Key = std::array<int64_t, 19>;
  void* handle_ = nullptr;
  std::map<Key, std::optional<Plan>> plans_;
  size_t made_ = 0;
};

// A handle serves one thread at a time. Destroying one waits for the whole device, which would invalidate another
// thread's capture, so a thread that ends leaves its planners to later ones.
class Planners {
 public:
  ~Planners() {
    const std::lock_guard lock(spare().mutex);
    spare().byDevice.insert(own_.begin(), own_.end());
  }

  static Planner& of(Stream& stream) {
    thread_local Planners planners;
    const int device = stream.device().index();
    activate(device);
    if (const auto found = planners.own_.find(device); found != planners.own_.end()) return *found->second;
    const std::lock_guard lock(spare().mutex);
    const auto left = spare().byDevice.extract(device);
    return *planners.own_.emplace(device, left ? left.mapped() : new Planner).first->second;
  }

 private:
  struct Spare {
    std::mutex mutex;
    std::multimap<int, Planner*> byDevice;
  };
  static Spare& spare() {
    static Spare& all = *new Spare;
    return all;
  }

  std::map<int, Planner*> own_;
};

}  // namespace

int cudnnVersion() { return int(Cudnn::load().getVersion()); }

bool canFuse(Stream& stream, const Convolution& op) {
  return suitsWinograd(stream, op) || Planners::of(stream).planFor(op).has_value();
}

}  // namespace cuda

void Convolution::runOnCuda(cuda::Stream& stream) const {
  using namespace cuda;
  if (suitsWinograd(stream, *this)) return convolveByWinograd(stream, *this);
  Planner& planner = Planners::of(stream);
  auto& plan = planner.planFor(*this);
  if (!plan) throw Error("ERR_CUDA", "conv2d: cuDNN has no deterministic engine for this dtype and shape on this GPU");
  plan->captured |= stream.capturing() != nullptr;
  std::vector<int64_t> ids{kX, kWeight, kY};
  std::vector<void*> pointers{x.data, weight.data, y.data};
  if (bias) ids.push_back(kBias), pointers.push_back(bias.data);
  Descriptor operands(Kind::VariantPack);
  operands.set(Attribute::PackIds, Type::Int64, ids)
      .set(Attribute::PackPointers, Type::Pointer, pointers)
      .set(Attribute::PackWorkspace, Type::Pointer, stream.scratch<char>(plan->workspaceBytes))
      .finalize();
  const Cudnn& cudnn = Cudnn::load();
  cudnn.check(cudnn.setStream(planner.handle(), stream.handle()));
  cudnn.check(cudnn.execute(planner.handle(), plan->descriptor.handle(), operands.handle()));
}

}  // namespace warpstep
