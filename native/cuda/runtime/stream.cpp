#include "cuda/runtime/stream.h"

#include <algorithm>

#include "core/parallel.h"
#include "cuda/runtime/driver.h"
#include "cuda/runtime/pinned.h"

namespace warpstep::cuda {
namespace {

// Uploads go in pieces so that the DMA of one overlaps the staging of the next.
constexpr size_t kUploadPiece = 8 << 20, kMaxStagedBytes = size_t(256) << 20;
// A stream-ordered copy from or to ordinary memory reuses one pinned block of this size.
constexpr size_t kRelayPiece = 32 << 20;
// Enough for a small model's whole step, since a graph also keeps any scratch that its capture outgrew.
constexpr size_t kSmallestScratch = 1 << 17;

// Holds `stream` until the host has set the word at `gate`. A callback that blocked instead would hold up the
// callbacks of every other stream.
void waitForGate(cudaStream_t stream, void* gate) {
  const Driver& driver = Driver::load();
  driver.check(driver.waitValue(stream, reinterpret_cast<CUdeviceptr>(gate), 1, CU_STREAM_WAIT_VALUE_EQ));
}

}  // namespace

cudaStream_t createStreamHandle() {
  cudaStream_t handle = nullptr;
  check(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking));
  return handle;
}

Stream::Stream(Device& device, cudaStream_t handle, Ownership ownership, warpstep::Graph* graph)
    : warpstep::Stream(device, graph), handle_(handle), ownership_(ownership) {}

void* Stream::scratchBytes(size_t bytes) {
  if (!scratch_ || scratch_->bytes() < bytes) {
    size_t size = kSmallestScratch;
    while (size < bytes) size *= 2;
    scratch_ = device().allocateScratch(*this, size);
    useFromNowOn(*scratch_);
  }
  return scratch_->data();
}

void Stream::runOnHost(HostTask task) {
  require(!capturing(), "host work cannot be captured");
  activate(device().index());
  addCallback(handle_, std::move(task));
}

void Stream::copyAsync(void* destination, const void* source, size_t bytes) {
  activate(device().index());
  check(cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, handle_));
}

void Stream::reclaimUploads() {
  while (!uploads_.empty() && (stagedBytes_ > kMaxStagedBytes || uploads_.front().sent->done())) {
    uploads_.front().sent->block();
    stagedBytes_ -= uploads_.front().bytes;
    uploads_.pop_front();
  }
}

void Stream::upload(void* destination, const void* host, size_t bytes) {
  require(!capturing(), "an upload cannot be captured");
  activate(device().index());
  for (size_t offset = 0; offset < bytes; offset += kUploadPiece) {
    const size_t piece = std::min(kUploadPiece, bytes - offset);
    reclaimUploads();
    auto block = allocatePinned(piece);
    parallelCopy(block.get(), static_cast<const char*>(host) + offset, piece);
    copyAsync(static_cast<char*>(destination) + offset, block.get(), piece);
    uploads_.push_back({record(), std::move(block), piece});
    stagedBytes_ += piece;
  }
}

void Stream::download(void* host, const void* source, size_t bytes) {
  require(!capturing(), "a read cannot be captured");
  activate(device().index());
  const auto block = allocatePinned(std::min(kRelayPiece, bytes));
  for (size_t offset = 0; offset < bytes; offset += kRelayPiece) {
    const size_t piece = std::min(kRelayPiece, bytes - offset);
    copyAsync(block.get(), static_cast<const char*>(source) + offset, piece);
    runOnHost([=] { parallelCopy(static_cast<char*>(host) + offset, block.get(), piece); });
  }
}

void Stream::transfer(const Buffer& to, void* destination, const Buffer& from, const void* source, size_t bytes) {
  require(!capturing(), "a copy between devices cannot be captured");
  activate(device().index());
  if (!to.device().isCpu() && !from.device().isCpu()) {
    return check(cudaMemcpyPeerAsync(destination, to.device().index(), source, from.device().index(), bytes, handle_));
  }
  if (to.isPinned() || from.isPinned()) return copyAsync(destination, source, bytes);
  if (to.device().isCpu()) return download(destination, source, bytes);
  // CUDA would read ordinary memory now rather than in stream order.
  const auto block = allocatePinned(std::min(kRelayPiece, bytes));
  for (size_t offset = 0; offset < bytes; offset += kRelayPiece) {
    const size_t piece = std::min(kRelayPiece, bytes - offset);
    runOnHost([=] { parallelCopy(block.get(), static_cast<const char*>(source) + offset, piece); });
    copyAsync(static_cast<char*>(destination) + offset, block.get(), piece);
  }
  runOnHost([block] {});
}

std::shared_ptr<warpstep::Event> Stream::recordEvent(bool timed) {
  return std::make_shared<Event>(gpu(), handle_, timed);
}

void Stream::waitForEvent(warpstep::Event& event) {
  activate(device().index());
  if (auto* own = dynamic_cast<Event*>(&event)) return check(cudaStreamWaitEvent(handle_, own->handle()));
  if (event.done()) return;
  const auto gate = allocatePinned(sizeof(uint32_t));
  *static_cast<uint32_t*>(gate.get()) = 0;
  event.notify([gate] { __atomic_store_n(static_cast<uint32_t*>(gate.get()), 1, __ATOMIC_RELEASE); });
  waitForGate(handle_, gate.get());
  runOnHost([gate] {});
}

void Stream::releaseQueue() {
  scratch_.reset();
  for (const auto& staged : uploads_) staged.sent->notify([block = staged.block] {});
  uploads_.clear();
  if (ownership_ == Ownership::Ours) check(cudaStreamDestroy(handle_));
}

}  // namespace warpstep::cuda
