// Collectives over NCCL, in its non-blocking mode so that no call can outlast the group's failure.
#include <map>

#include "cuda/kernel/launch.cuh"
#include "cuda/libraries/nccl_error.h"
#include "cuda/runtime/pinned.h"
#include "group/group.h"

namespace warpstep::cuda {
namespace {

using std::chrono::seconds;
// Starting NCCL takes seconds however promptly the ranks meet.
constexpr seconds kShortestTimeToConnect{120};
constexpr seconds kWaitForCallInProgress{2};
constexpr char kStart[] = "its start";

// A byte for each rank of the largest world. It is never freed, since NCCL may still be launching a failed trial.
uint8_t* trialBytes() {
  static const auto& bytes = *new std::shared_ptr<void>(allocatePinned(1024));
  return static_cast<uint8_t*>(bytes.get());
}

// NCCL loads its kernels once for a process and a device.
std::atomic<bool>& hasPassedTrial(int device) {
  static std::mutex mutex;
  static auto& byDevice = *new std::map<int, std::atomic<bool>>;
  const std::lock_guard lock(mutex);
  return byDevice[device];
}

group::milliseconds patienceOf(const group::Session& session) {
  return std::max<group::milliseconds>(session.membership().timeout, kShortestTimeToConnect);
}

// Polls until `done`, the group's failure or the end of its patience.
template <class Done>
void waitUntil(group::Session& session, const Done& done) {
  const auto began = group::Clock::now();
  const auto patience = patienceOf(session);
  do {
    const auto waited = group::Clock::now() - began;
    if (waited > group::milliseconds(5)) std::this_thread::sleep_for(group::milliseconds(1));
    if (waited > kWaitForCallInProgress) session.channel().failIfAnyLeft();
    if (waited > patience)
      throw Error("ERR_TIMEOUT", "NCCL did not return within " + std::to_string(patience.count()) + " ms");
    if (const auto failure = session.channel().failure()) throw *failure;
  } while (!done());
}

__global__ void noteFinished(group::Signals* signals, int32_t* failed) {
  awaitEarlierKernels();
  const volatile group::Signals* latest = signals;
  if (latest->aborted || latest->graphsDiffer) *failed = 1;
  atomicAdd(reinterpret_cast<unsigned long long*>(&signals->finished), 1);
}

// A max over the ranks turns this pair into the highest number and minus the lowest.
__global__ void offerGraphNumber(int64_t* pair, int64_t number) {
  awaitEarlierKernels();
  pair[0] = number;
  pair[1] = -number;
}

__global__ void compareGraphNumbers(const int64_t* pair, volatile group::Signals* signals) {
  awaitEarlierKernels();
  // An aborted collective leaves any values.
  if (pair[0] != -pair[1] && !signals->aborted) signals->graphsDiffer = 1;
}

// Of a Reducible dtype.
int ncclTypeOf(DType dtype) {
  static const auto& types = *new std::map<DType, int>{
      {DType::Int8, Nccl::kInt8},       {DType::UInt8, Nccl::kUInt8},      {DType::Int32, Nccl::kInt32},
      {DType::Int64, Nccl::kInt64},     {DType::Float16, Nccl::kFloat16},  {DType::Float32, Nccl::kFloat32},
      {DType::Float64, Nccl::kFloat64}, {DType::BFloat16, Nccl::kBFloat16}};
  return types.at(dtype);
}

int ncclOpOf(Reduction reduction) {
  if (reduction == Reduction::Sum) return Nccl::kSum;
  if (reduction == Reduction::Mean) return Nccl::kAverage;
  return reduction == Reduction::Min ? Nccl::kMin : Nccl::kMax;
}

const char* nameOf(CollectiveKind kind) {
  constexpr const char* kNames[] = {"allGather", "allReduce", "reduceScatter", "broadcast"};
  return kNames[int(kind)];
}

class NcclTransport final : public group::Transport {
 public:
  explicit NcclTransport(int device) : device_(device) {
    activate(device);
    signals_ = allocatePinned(sizeof(group::Signals));
    signals() = {};
  }

  ~NcclTransport() override {
    if (trialStream_) succeeded(cudaStreamDestroy(trialStream_));
  }

  group::Signals& signals() override { return *static_cast<group::Signals*>(signals_.get()); }

  void connect(group::Session& session, const std::string& libraryPath) override {
    const auto& membership = session.membership();
    activate(device_);
    nccl_ = &Nccl::load(libraryPath);
    rank_ = membership.rank;
    prepare();
    session.reportLateOnceSet(
        {signals_, &signals().graphsDiffer},
        {"ERR_COLLECTIVE_MISMATCH", "the ranks disagree: they replayed different graphs with collectives"});
    Nccl::UniqueId id{};
    if (membership.rank == 0) expect(nccl_->getUniqueId(&id), kStart);
    const auto patience = patienceOf(session);
    session.agree(session.takeTurn(), "NCCL's start", {id.bytes, sizeof id}, patience)[0].copy(id.bytes, sizeof id);
    Nccl::Config config;
    call(session, kStart,
         [&] { return nccl_->commInitRankConfig(&communicator_, membership.worldSize, id, membership.rank, &config); });
    // Later groups skip the trial, since it could cross with the collectives of an open one.
    const auto notes =
        session.agree(session.takeTurn(), "the end of NCCL's start", hasPassedTrial(device_) ? "" : "new", patience);
    if (std::count(notes.begin(), notes.end(), "new") > 0) runTrial(session);
  }

  void launch(group::Session& session, warpstep::Stream& anyStream, const Collective& op) override {
    auto& stream = static_cast<Stream&>(anyStream);
    const size_t count = op.reduces() ? op.count : op.count * sizeOf(op.send.dtype);
    const int type = ncclTypeOf(op.reduces() ? op.send.dtype : DType::UInt8), reduction = ncclOpOf(op.reduction);
    try {
      activate(device_);
      call(session, nameOf(op.kind), [&] {
        require(communicator_ != nullptr, "the group is not connected");
        const auto [send, receive, queue] = std::tuple(op.send.data, op.receive.data, stream.handle());
        if (op.kind == CollectiveKind::AllGather)
          return nccl_->allGather(send, receive, count, type, communicator_, queue);
        if (op.kind == CollectiveKind::Broadcast)
          return nccl_->broadcast(send, receive, count, type, op.root, communicator_, queue);
        const auto reduce = op.kind == CollectiveKind::AllReduce ? nccl_->allReduce : nccl_->reduceScatter;
        return reduce(send, receive, count, type, reduction, communicator_, queue);
      });
      cuda::launch(stream, noteFinished, {1, 1}, &signals(), op.failed);
    } catch (...) {
      session.throwFailure(currentError());
    }
  }

  // NCCL pairs collectives by their order alone, so different graphs of like shapes would give wrong sums.
  void compareGraphs(group::Session& session, warpstep::Stream& anyStream, uint64_t graph) override {
    auto& stream = static_cast<Stream&>(anyStream);
    try {
      activate(device_);
      int64_t* pair = stream.scratch<int64_t>(2);
      cuda::launch(stream, offerGraphNumber, {1, 1}, pair, int64_t(graph));
      call(session, "a capture", [&] {
        require(communicator_ != nullptr, "the group is not connected");
        return nccl_->allReduce(pair, pair, 2, ncclTypeOf(DType::Int64), ncclOpOf(Reduction::Max), communicator_,
                                stream.handle());
      });
      cuda::launch(stream, compareGraphNumbers, {1, 1}, pair, &signals());
    } catch (...) {
      session.throwFailure(currentError());
    }
  }

  std::optional<Error> asyncFailure() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    int state = Nccl::kSuccess;
    if (lock && communicator_) nccl_->commGetAsyncError(communicator_, &state);
    if (state == Nccl::kSuccess || state == Nccl::kInProgress) return std::nullopt;
    return ncclError(*nccl_, state, rank_, "a queued collective");
  }

  void abort() override {
    // A call that does not return is itself waiting for this abort.
    std::unique_lock lock(mutex_, kWaitForCallInProgress);
    void* communicator = std::exchange(communicator_, nullptr);
    if (lock) lock.unlock();
    if (!communicator) return;
    activate(device_);
    nccl_->commAbort(communicator);
  }

 private:
  // warpstep's own part of the start.
  void prepare() try {
    // Loading a kernel for its first launch can wait for the device, which a collective may then be holding.
    cudaFuncAttributes attributes;
    const KernelAddress kernels[] = {noteFinished, offerGraphNumber, compareGraphNumbers};
    for (const auto kernel : kernels) check(kernel.readAttributes(attributes));
    trialBytes_ = trialBytes();
    trialStream_ = createStreamHandle();
  } catch (const Error& error) {
    throw Error(error.code(), "rank " + std::to_string(rank_) + " could not prepare for NCCL: " + error.what());
  }

  // Short of memory, NCCL starts without its kernels and says nothing. Only a launch shows it.
  void runTrial(group::Session& session) {
    call(session, kNcclTrial, [&] {
      return nccl_->allGather(trialBytes_ + rank_, trialBytes_, 1, ncclTypeOf(DType::UInt8), communicator_,
                              trialStream_);
    });
    waitUntil(session, [&] {
      if (const auto failure = asyncFailure()) throw *failure;
      const cudaError_t status = cudaStreamQuery(trialStream_);
      if (status != cudaErrorNotReady) check(status);
      return succeeded(status);
    });
    // No rank may go on, and perhaps exit, while another's trial still needs it.
    session.agree(session.takeTurn(), "the end of NCCL's trial", "", patienceOf(session));
    hasPassedTrial(device_) = true;
  }

  void expect(int status, std::string_view during) const {
    if (status != Nccl::kSuccess) throw ncclError(*nccl_, status, rank_, during);
  }

  // Until NCCL has left kInProgress its kernel may not be queued yet, so nothing else may be.
  template <class Start>
  void call(group::Session& session, std::string_view name, const Start& start) {
    int status = Nccl::kInProgress;
    bool started = false;
    waitUntil(session, [&] {
      const std::lock_guard lock(mutex_);
      if (!std::exchange(started, true))
        status = start();
      else if (communicator_)
        expect(nccl_->commGetAsyncError(communicator_, &status), name);
      return status != Nccl::kInProgress;
    });
    expect(status, name);
  }

  const int device_;
  int rank_ = 0;
  std::shared_ptr<void> signals_;
  const Nccl* nccl_ = nullptr;
  std::timed_mutex mutex_;
  void* communicator_ = nullptr;
  uint8_t* trialBytes_ = nullptr;
  // Outlives a failed trial, which NCCL may still be launching.
  cudaStream_t trialStream_ = nullptr;
};

}  // namespace

std::unique_ptr<group::Transport> createTransport(warpstep::Device& device, const group::Endpoint& hub) {
  // Set here, on the JavaScript thread, since the environment must not change while that thread reads it.
  const auto setUnlessSet = [](const char* name, const char* value) { setenv(name, value, 0); };
  // Connecting at the start leaves no later call that could wait for a peer.
  setUnlessSet("NCCL_RUNTIME_CONNECT", "0");
  // Groups have streams of their own, and could deadlock if devices ran their kernels in different orders.
  setUnlessSet("NCCL_LAUNCH_ORDER_IMPLICIT", "1");
  // An NVSwitch adds in no fixed order, so its sums can differ from one call to the next.
  setUnlessSet("NCCL_NVLS_ENABLE", "0");
  // A captured tensor may span several physical allocations, which NCCL cannot register as one.
  setUnlessSet("NCCL_GRAPH_REGISTER", "0");
  // A job that meets on loopback stays there.
  if (hub.address.rfind("127.", 0) == 0 || hub.address == "::1") setUnlessSet("NCCL_SOCKET_IFNAME", "lo");

  return std::make_unique<NcclTransport>(device.index());
}

int ncclVersion(const std::string& path) {
  int version = 0;
  Nccl::load(path).getVersion(&version);
  return version;
}

}  // namespace warpstep::cuda
