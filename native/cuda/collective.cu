// Collectives over NCCL, in its non-blocking mode so that no call can outlast the group's failure.
#include "core/group/group.h"
#include "cuda/kernel/launch.cuh"
#include "cuda/runtime/nccl.h"
#include "cuda/runtime/pinned.h"

namespace warpstep::cuda {
namespace {

using std::chrono::seconds;
// Starting NCCL takes seconds however promptly the ranks meet.
constexpr seconds kShortestTimeToConnect{120};
constexpr seconds kWaitForCallInProgress{2};
constexpr char kStart[] = "its start";

group::milliseconds patienceOf(const group::Session& session) {
  return std::max<group::milliseconds>(session.membership().timeout, kShortestTimeToConnect);
}

__global__ void noteFinished(group::Signals* signals, int32_t* failed) {
  awaitEarlierKernels();
  if (*static_cast<volatile int32_t*>(&signals->aborted)) *failed = 1;
  atomicAdd(reinterpret_cast<unsigned long long*>(&signals->finished), 1);
}

int ncclTypeOf(DType dtype) {
  constexpr DType kByCode[] = {DType::Int8,        DType::UInt8,   DType::Int32,   DType(kDTypeCount), DType::Int64,
                               DType(kDTypeCount), DType::Float16, DType::Float32, DType::Float64,     DType::BFloat16};
  return int(std::find(std::begin(kByCode), std::end(kByCode), dtype) - kByCode);
}

int ncclOpOf(Reduction reduction) {
  constexpr Reduction kByCode[] = {Reduction::Sum, Reduction(-1), Reduction::Max, Reduction::Min, Reduction::Mean};
  return int(std::find(std::begin(kByCode), std::end(kByCode), reduction) - kByCode);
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

  group::Signals& signals() override { return *static_cast<group::Signals*>(signals_.get()); }

  void connect(group::Session& session, const std::string& libraryPath) override {
    const auto& membership = session.membership();
    activate(device_);
    nccl_ = &Nccl::load(libraryPath);
    rank_ = membership.rank;
    Nccl::UniqueId id{};
    if (membership.rank == 0) expect(nccl_->getUniqueId(&id), kStart);
    session.agree(session.takeTurn(), "NCCL's start", {id.bytes, sizeof id}, patienceOf(session))[0].copy(id.bytes,
                                                                                                          sizeof id);
    Nccl::Config config;
    call(session, kStart,
         [&] { return nccl_->commInitRankConfig(&communicator_, membership.worldSize, id, membership.rank, &config); });
    // Loading a kernel for its first launch can wait for the device, which a collective may then be holding.
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, noteFinished));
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

  std::optional<Error> asyncFailure() override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    int state = Nccl::kSuccess;
    if (lock && communicator_) nccl_->commGetAsyncError(communicator_, &state);
    if (state == Nccl::kSuccess || state == Nccl::kInProgress) return std::nullopt;
    return errorOf(state, "a queued collective");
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
  // Every rank is sent this error, so it says whose it is.
  Error errorOf(int status, const char* during) const {
    const std::string detail = nccl_->getLastError(nullptr);
    const bool duplicate = detail.find("Duplicate GPU") != std::string::npos;
    return {status == Nccl::kRemoteError ? "ERR_PEER_LOST" : "ERR_CUDA",
            "NCCL failed on rank " + std::to_string(rank_) + " in " + during + ": " + nccl_->getErrorString(status) +
                ". " + detail +
                (duplicate ? ". For ranks to share a GPU, start them with `warpstep run --share-gpu`" : "")};
  }

  void expect(int status, const char* during) const {
    if (status != Nccl::kSuccess) throw errorOf(status, during);
  }

  // Until NCCL has left kInProgress its kernel may not be queued yet, so nothing else may be.
  template <class Start>
  void call(group::Session& session, const char* name, const Start& start) {
    const auto patience = patienceOf(session);
    const auto began = group::Clock::now();
    int status = Nccl::kInProgress;
    for (bool started = false; status == Nccl::kInProgress; started = true) {
      const auto waited = group::Clock::now() - began;
      if (waited > group::milliseconds(5)) std::this_thread::sleep_for(group::milliseconds(1));
      if (waited > kWaitForCallInProgress) session.channel().failIfAnyLeft();
      if (waited > patience)
        throw Error("ERR_TIMEOUT", "NCCL did not return within " + std::to_string(patience.count()) + " ms");
      if (const auto failure = session.channel().failure()) throw *failure;
      const std::lock_guard lock(mutex_);
      if (!started)
        status = start();
      else if (communicator_)
        expect(nccl_->commGetAsyncError(communicator_, &status), name);
    }
    expect(status, name);
  }

  const int device_;
  int rank_ = 0;
  std::shared_ptr<void> signals_;
  const Nccl* nccl_ = nullptr;
  std::timed_mutex mutex_;
  void* communicator_ = nullptr;
};

}  // namespace

std::unique_ptr<group::Transport> createTransport(warpstep::Device& device, const group::Endpoint& hub) {
  // Connecting at the start leaves no later call that could wait for a peer. A job that meets on loopback stays there.
  // Set here, on the JavaScript thread, since the environment must not change while that thread reads it.
  setenv("NCCL_RUNTIME_CONNECT", "0", 0);
  if (hub.address.rfind("127.", 0) == 0 || hub.address == "::1") setenv("NCCL_SOCKET_IFNAME", "lo", 0);

  return std::make_unique<NcclTransport>(device.index());
}

int ncclVersion(const std::string& path) {
  int version = 0;
  Nccl::load(path).getVersion(&version);
  return version;
}

}  // namespace warpstep::cuda
