// Streams, events and graphs.
#include "binding/call.h"
#include "core/graph.h"

namespace warpstep::binding {

WS_EXPORT(createStream) { call.returnsHandle(call.device().createStream()); }

WS_EXPORT(wrapStream) {
  [[maybe_unused]] Device& device = call.device();
  require(!device.isCpu(), "only a CUDA stream can be wrapped");
#ifdef WARPSTEP_WITH_CUDA
  call.returnsHandle(static_cast<cuda::Device&>(device).wrapStream(reinterpret_cast<cudaStream_t>(call.address())));
#endif
}

WS_EXPORT(streamAddress) {
  uint64_t address = 0;
  [[maybe_unused]] Stream& stream = call.stream();
#ifdef WARPSTEP_WITH_CUDA
  if (!stream.device().isCpu()) address = reinterpret_cast<uint64_t>(static_cast<cuda::Stream&>(stream).handle());
#endif
  call.returns(Napi::BigInt::New(call.env(), address));
}

WS_EXPORT(recordEvent) { call.returnsHandle(call.stream().record(true)); }

WS_EXPORT(waitForEvent) {
  Stream& stream = call.stream();
  stream.wait(call.object<Event>());
}

WS_EXPORT(waitForStream) {
  Stream& stream = call.stream();
  stream.wait(*call.stream().record());
}

WS_EXPORT(millisecondsBetween) {
  const auto start = share(call.object<Event>()), end = share(call.object<Event>());
  require(!start->isCaptured() && !end->isCaptured(), "an event recorded in a graph capture has no time");
  call.returnsPromise(
      [&](const auto& ticket) {
        for (const auto& event : {start, end}) event->notify([ticket] {});
      },
      [start, end, env = call.env()] { return Napi::Number::New(env, end->millisecondsSince(*start)); });
}

WS_EXPORT(synchronizeStream) {
  Stream& stream = call.stream();
  require(!stream.capturing(), "a capture cannot be waited for");
  call.returnsAfter(
      stream.device(), [&](const HostTask& task) { stream.runOnHost(task); },
      [env = call.env()] { return env.Undefined(); });
}

WS_EXPORT(synchronizeDevice) {
  Device& device = call.device();
  device.cache().rest();
  call.returnsAfter(
      device, [&](const HostTask& task) { device.afterOutstandingWork(task); },
      [&device, env = call.env()] {
        device.freeFinished();
        return env.Undefined();
      });
}

WS_EXPORT(createGraph) {
  Stream& origin = call.stream();
  call.returnsHandle(origin.device().createGraph(origin));
}

WS_EXPORT(addCaptureStream) { call.returnsHandle(call.object<Graph>().addCaptureStream()); }

WS_EXPORT(finishGraph) { call.object<Graph>().finish(); }

WS_EXPORT(replayGraph) {
  Stream& stream = call.stream();
  call.object<Graph>().replay(stream);
}

}  // namespace warpstep::binding
