// The queue interface that both back ends implement.
#pragma once

#include <functional>
#include <unordered_map>

#include "core/object.h"

namespace warpstep {

class Buffer;
class Device;
class Graph;
class Resource;

// Runs on a back end's own thread. It must not call CUDA, wait for queued work, or own an Object.
using HostTask = std::function<void()>;

// A place in a stream that costs no event: after `epoch` of its events, and before the next.
struct StreamPosition {
  uint64_t streamId, epoch;
};

// A point in a stream.
class Event : public Object {
 public:
  bool isCaptured() const { return graphId_ != 0; }
  virtual bool done() = 0;
  virtual void block() = 0;
  // Runs `task` once the point has passed, also when the device has failed.
  virtual void notify(HostTask task) = 0;
  // Both events must be timed and done.
  virtual double millisecondsSince(Event& start) = 0;

 private:
  friend class Stream;
  uint64_t streamId_ = 0;
  uint64_t epoch_ = 0;
  uint64_t graphId_ = 0;
};

class Stream : public Object {
 public:
  // With a graph, this is a capture stream: work is recorded in the graph instead of run.
  Stream(Device& device, Graph* graph);

  Device& device() const { return device_; }
  Graph* capturing() const { return graph_; }
  bool isClosed() const { return closed_; }
  // This stream, or for a capture stream the real one that the capture began on.
  Stream& uncaptured();

  // Keeps `resource` valid for the op being queued. Each op must say so again.
  void use(Resource& resource) { useUntil(resource, epoch_); }
  // The same for whatever is queued here until the resource is freed.
  void useFromNowOn(Resource& resource) { useUntil(resource, UINT64_MAX); }

  StreamPosition position() const { return {id_, epoch_}; }
  // Whether work queued here from now on is known to run after what had been queued at `position`.
  bool isAfter(StreamPosition position) const;
  // Makes it so, for a position in `other`.
  void waitUntilAfter(Stream& other, StreamPosition position);

  // After `close`, the end of the stream.
  std::shared_ptr<Event> record(bool timed = false);
  // The event may be of any device.
  void wait(Event& event);
  // A capture stream ignores this: it ends with its capture.
  void close() override;

  // Runs `task` in stream order, also when the device has failed: later work waits for it.
  virtual void runOnHost(HostTask task) = 0;
  // Has finished with `host` when it returns.
  virtual void upload(void* destination, const void* host, size_t bytes) = 0;
  // `host` is ordinary memory, filled in stream order.
  virtual void download(void* host, const void* source, size_t bytes) = 0;

 protected:
  virtual std::shared_ptr<Event> recordEvent(bool timed) = 0;
  virtual void waitForEvent(Event& event) = 0;
  // Lets go of the queue without waiting for it.
  virtual void releaseQueue() = 0;

 private:
  friend class Graph;
  void end();
  void useUntil(Resource& resource, uint64_t epoch);

  Device& device_;
  Graph* graph_;
  const uint64_t id_;
  bool closed_ = false;
  std::shared_ptr<Event> end_;
  // Events recorded so far, and the latest of each other stream that this one has waited for.
  uint64_t epoch_ = 0;
  std::unordered_map<uint64_t, uint64_t> awaitedEpochs_;
};

}  // namespace warpstep
