#pragma once

#include <atomic>

#include "core/device.h"
#include "core/latch.h"
#include "core/ops/collective.h"
#include "group/channel.h"
#include "group/hub.h"

namespace warpstep::group {

class Session;

// Host memory that the device shares, so that watching it takes no call that a stuck device could block.
struct Signals {
  uint64_t finished;
  int32_t aborted;
  // Set by the device when the ranks have begun to replay different graphs.
  int32_t graphsDiffer;
};

// What moves a back end's data.
class Transport {
 public:
  virtual ~Transport() = default;

  virtual Signals& signals() = 0;
  // Off the JavaScript thread, once all ranks have joined.
  virtual void connect(Session&, const std::string& /*libraryPath*/) {}
  // Queues the collective, and after it adds 1 to `finished`.
  virtual void launch(Session& session, Stream& stream, const Collective& collective) = 0;
  // Captured before a graph's first collective, if the back end could pair it with another graph's on another rank.
  virtual void compareGraphs(Session&, Stream&, uint64_t /*graph*/) {}
  virtual std::optional<Error> asyncFailure() { return std::nullopt; }
  // Ends whatever is running and frees everything. It may wait until graphs that use it have been dropped.
  virtual void abort() {}
};

// A rank's part in a group: agreement before each launch, and a watchdog over what has been launched. Unlike an Object
// it may be used from any thread.
class Session : public std::enable_shared_from_this<Session> {
 public:
  // Rank 0, which hosts the rendezvous, has an `admission`.
  Session(Device& device, Membership membership, std::optional<Admission> admission,
          std::unique_ptr<Transport> transport);
  ~Session() {
    leave();
    awaitAbort();
  }

  Channel& channel() { return channel_; }
  Transport& transport() { return *transport_; }
  const Membership& membership() const { return channel_.membership(); }

  Sequence& sequence() { return sequence_; }

  void connect(const Digest& answer, const std::string& libraryPath);
  uint64_t takeTurn() { return sequence_.takeTurn(); }
  // Fails the group unless every rank gives the same description. Returns every rank's note.
  std::vector<std::string> agree(uint64_t turn, const std::string& description, const std::string& note = "",
                                 std::optional<milliseconds> patience = {}, std::function<bool()> isTerminated = {});

  void expectHealthy();
  // A collective is being queued, or replayed.
  void countLaunch() { ++launched_; }
  // A queued collective will not finish: the device's next read throws, unless the caller has been told already.
  void reportLate(const Error& error) { faults_.report(error, told_); }
  // The same from the moment that the device sets `flag`.
  void reportLateOnceSet(std::shared_ptr<const int32_t> flag, const Error& error) {
    faults_.reportOnceSet(std::move(flag), error, told_);
  }
  [[noreturn]] void throwFailure(const Error& error);

  // Waits for this rank's collectives to finish on every rank, or for the group to fail, disconnects, and starts
  // the transport's abort.
  void leave();
  // After `leave`. NCCL's abort can wait for the other ranks' own, which may be leaving their groups in another order.
  // So this gives up after a few seconds, and the abort goes on in the background.
  void awaitAbort();

 private:
  Progress progress();
  Progress watch();
  void failIfStuck(Progress progress, Clock::duration stalled);
  void failIfSequencesDiffer();
  void abortOnce();

  Faults& faults_;
  const bool onCpu_;
  std::shared_ptr<Transport> transport_;
  std::unique_ptr<Hub> hub_;
  std::atomic<uint64_t> launched_{0};
  Faults::Told told_ = std::make_shared<std::atomic<bool>>(false);
  Sequence sequence_;
  // The watchdog's own.
  uint64_t lastFinished_ = 0;
  Clock::time_point lastAdvance_ = Clock::now(), lastTick_ = lastAdvance_;
  // Null until the abort starts.
  std::shared_ptr<Latch> aborted_;
  Clock::time_point abortDeadline_;
  std::once_flag left_;
  Channel channel_;
};

}  // namespace warpstep::group
