// Buffers, and bytes moving between them and JavaScript.
#include "binding/call.h"
#ifdef WARPSTEP_WITH_CUDA
#include "cuda/runtime/pinned.h"
#endif

namespace warpstep::binding {
namespace {

constexpr int64_t kMaxBytes = int64_t(1) << 57;

struct Reading {
  Stream& stream;
  Dense source;
  size_t bytes;
  // JavaScript sees it only after it is filled, so nothing can detach it meanwhile.
  Napi::ArrayBuffer target;

  explicit Reading(Call& call) : stream(call.stream()) {
    require(!stream.capturing(), "a read cannot be captured");
    const int64_t count = call.count();
    source = call.dense(count, AnyType::kMask);
    bytes = count * sizeOf(source.dtype);
    // Through the constructor, which throws where napi_create_arraybuffer would abort the process.
    try {
      const auto constructor = call.env().Global().Get("ArrayBuffer").As<Napi::Function>();
      target = constructor.New({Napi::Number::New(call.env(), double(bytes))}).As<Napi::ArrayBuffer>();
      require(target.ByteLength() == bytes, "the ArrayBuffer constructor has been replaced");
    } catch (const Napi::Error&) {
      throw Error("ERR_OUT_OF_MEMORY", "read: no room for an ArrayBuffer of " + std::to_string(bytes) + " bytes");
    }
  }

  void start() {
    if (bytes > 0) stream.download(target.Data(), source.data, bytes);
  }
};

}  // namespace

WS_EXPORT(allocate) {
  Stream& stream = call.stream();
  const size_t bytes = call.count(kMaxBytes);
  call.returnsHandle(stream.device().allocate(stream, bytes, call.flag()));
  call.environment().noteAllocation();
}

WS_EXPORT(allocatePinned) {
  [[maybe_unused]] Device& gpu = call.device();
  require(!gpu.isCpu(), "pinning memory takes a GPU");
#ifdef WARPSTEP_WITH_CUDA
  const size_t bytes = call.count(kMaxBytes);
  Device& cpu = call.environment().device(kCpuIndex);
  cuda::activate(gpu.index());
  auto memory = cpu::fitsInHostMemory(cpu, bytes) ? cuda::tryAllocatePinned(bytes) : nullptr;
  if (!memory) cpu.throwOutOfMemory(bytes);
  call.returnsHandle(cpu.adopt(std::make_shared<Buffer>(cpu, memory.get(), bytes, memory, true)));
  call.environment().noteAllocation();
#endif
}

WS_EXPORT(deviceOfPointer) {
  [[maybe_unused]] const auto* pointer = reinterpret_cast<void*>(call.address());
  call.returnsNumber(kCpuIndex);
#ifdef WARPSTEP_WITH_CUDA
  cudaPointerAttributes attributes{};
  if (!cuda::succeeded(cudaPointerGetAttributes(&attributes, pointer))) return;
  if (attributes.type == cudaMemoryTypeDevice || attributes.type == cudaMemoryTypeManaged) {
    call.returnsNumber(attributes.device);
  }
#endif
}

WS_EXPORT(wrapPointer) {
  Device& device = call.device();
  require(!device.isCpu(), "only CUDA memory can be wrapped");
  void* data = reinterpret_cast<void*>(call.address());
  const size_t bytes = call.count(kMaxBytes);
  const auto owner = call.value();
  require(owner.IsObject(), "expected an object");
  auto kept = std::make_shared<Napi::ObjectReference>(Napi::Persistent(owner.As<Napi::Object>()));
  auto ticket = call.environment().mailbox().ticket([kept] {}, false);
  call.returnsHandle(std::make_shared<Buffer>(device, data, bytes, std::move(ticket)));
}

// Whoever is given the address may queue work on it at any time.
WS_EXPORT(addressOf) {
  Stream& stream = call.stream();
  const int64_t count = call.count();
  const Located view = call.denseOnAnyDevice(count, AnyType::kMask);
  require(&view.buffer->device() == &stream.device(), "the view and the stream are on different devices");
  stream.useFromNowOn(*view.buffer);
  call.returns(Napi::BigInt::New(call.env(), reinterpret_cast<uint64_t>(view.dense.data)));
}

WS_EXPORT(upload) {
  Stream& stream = call.stream();
  const int64_t count = call.count();
  const Dense destination = call.dense(count, AnyType::kMask);
  const auto [data, bytes] = call.bytes();
  require(int64_t(bytes) == count * sizeOf(destination.dtype), "the data and the view differ in size");
  if (bytes > 0) stream.upload(destination.data, data, bytes);
}

WS_EXPORT(download) {
  Reading reading(call);
  auto target = std::make_shared<Napi::Reference<Napi::ArrayBuffer>>(Napi::Persistent(reading.target));
  call.returnsAfter(
      reading.stream.device(),
      [&](const HostTask& task) {
        reading.start();
        reading.stream.runOnHost(task);
      },
      [target] { return target->Value(); });
}

WS_EXPORT(downloadSync) {
  Reading reading(call);
  reading.start();
  const LateError late = noLateError();
  reading.stream.runOnHost(reading.stream.device().faults().collectInto(late));
  reading.stream.record()->block();
  reading.stream.device().throwLateError(late);
  call.returns(reading.target);
}

// Like downloadSync, but a late error stays for the next read.
WS_EXPORT(peekSync) {
  Reading reading(call);
  reading.start();
  reading.stream.record()->block();
  call.returns(reading.target);
}

// Runs on the GPU's stream, ordered with the other device's stream both before and after.
WS_EXPORT(transfer) {
  Stream &toStream = call.stream(), &fromStream = call.stream();
  const int64_t count = call.count();
  const Located to = call.denseOnAnyDevice(count, AnyType::kMask);
  const Located from = call.denseOnAnyDevice(count, only(to.dense.dtype));
  require(&to.buffer->device() == &toStream.device() && &from.buffer->device() == &fromStream.device() &&
              &toStream.device() != &fromStream.device(),
          "expected a view and a stream on each of two devices");
  require(!toStream.capturing() && !fromStream.capturing(), "a copy between devices cannot be captured");
#ifdef WARPSTEP_WITH_CUDA
  const bool toHost = toStream.device().isCpu();
  auto& carrier = static_cast<cuda::Stream&>(toHost ? fromStream : toStream);
  Stream& other = toHost ? toStream : fromStream;
  // Each buffer is noted on its own device's stream, which is ordered after the copy.
  toStream.use(*to.buffer);
  fromStream.use(*from.buffer);
  // In a run of copies, waiting each time would send every one of them through two host threads.
  auto* host = dynamic_cast<cpu::Stream*>(&other);
  if (!host || !host->onlyFollows(carrier)) carrier.wait(*other.record());
  carrier.transfer(*to.buffer, to.dense.data, *from.buffer, from.dense.data, count * sizeOf(to.dense.dtype));
  if (host)
    host->follow(carrier);
  else
    other.wait(*carrier.record());
#endif
}

}  // namespace warpstep::binding
