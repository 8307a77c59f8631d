#pragma once

#include <atomic>
#include <future>

#include "core/device.h"
#include "core/ops/collective.h"
#include "group/channel.h"
#include "group/hub.h"

namespace warpstep::group {

class Session;

// Host memory that the device shares, so that watching it takes no call that a stuck device could block.
struct Signals {
  uint64_t finished;
  int32_t aborted;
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
  virtual std::optional<Error> asyncFailure() { return std::nullopt; }
  // Ends whatever is running and frees everything. It may wait until graphs that use it have been dropped.
  virtual void abort() {}
};

// A rank's part in a group: agreement before each launch, and a watchdog over what has been launched. Unlike an Object
// it may be used from any thread.
class Session : public std::enable_shared_from_this<Session> {
 public:
  Session(Device& device, Membership membership, std::unique_ptr<Transport> transport);
  ~Session() { leave(); }

  Channel& channel() { return channel_; }
  Transport& transport() { return *transport_; }
  const Membership& membership() const { return channel_.membership(); }

  void connect(const std::string& libraryPath);
  // Calls are matched across ranks by the order in which they take their turns.
  uint64_t takeTurn() { return turns_++; }
  // Fails the group unless every rank gives the same description. Returns every rank's note.
  std::vector<std::string> agree(uint64_t turn, const std::string& description, const std::string& note = "",
                                 std::optional<milliseconds> patience = {}, std::function<bool()> isTerminated = {});

  void expectHealthy();
  // A collective is being queued, or replayed. Ranks number their collectives alike.
  void countLaunch(uint64_t collective);
  // A queued collective will not finish: the device's next read throws, unless the caller has been told already.
  void reportLate(const Error& error) { faults_.report(error, told_); }
  [[noreturn]] void throwFailure(const Error& error);

  // Waits for this rank's collectives to finish on every rank, or for the group to fail, and disconnects.
  void leave();

 private:
  Progress progress();
  Progress watch();
  void failIfStuck(Progress progress, Clock::duration stalled);
  void failIfReplaysDiffer();
  void abortOnce();

  Faults& faults_;
  const bool onCpu_;
  std::unique_ptr<Transport> transport_;
  std::unique_ptr<Hub> hub_;
  std::atomic<uint64_t> turns_{0}, launched_{0};
  std::shared_ptr<std::atomic<bool>> told_ = std::make_shared<std::atomic<bool>>(false);
  // A hash of the collectives launched so far, for each of the latest counts of them.
  std::mutex historyMutex_;
  std::vector<uint64_t> history_ = std::vector<uint64_t>(1 << 14);
  // The watchdog's own.
  uint64_t lastFinished_ = 0;
  Clock::time_point lastAdvance_ = Clock::now(), lastTick_ = lastAdvance_;
  std::future<void> aborting_;
  std::once_flag left_;
  Channel channel_;
};

}  // namespace warpstep::group
