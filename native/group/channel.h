#pragma once

#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "group/sequence.h"
#include "group/socket.h"

namespace warpstep::group {

struct Membership {
  int rank, worldSize;
  Endpoint hub;
  milliseconds timeout;
};

struct Progress {
  uint64_t launched = 0, finished = 0;
  Position position;
};

struct Peer : Progress {
  bool left = false;
};

// "rank 1" or "ranks 1, 3", of those that `pick` picks; empty if none.
std::string nameRanks(int worldSize, const std::function<bool(int)>& pick);

// One rank's line to the hub, served by a thread of its own. Any thread may call it. Its first failure is final, and
// is passed on to the other ranks.
class Channel {
 public:
  using Round = std::pair<uint64_t, uint64_t>;

  // `onTick` runs every few milliseconds on the channel's thread, and returns what to tell the others.
  Channel(Membership membership, std::function<Progress()> onTick);
  ~Channel() { stop(); }

  const Membership& membership() const { return membership_; }
  std::string localAddress();

  // Waits for the hub. It has a connection of its own, so the answer may take as long as JavaScript is busy.
  std::string fetchChallenge();
  // Returns when every rank has joined.
  void join(const Digest& answer);
  struct Deadline {
    const std::string& call;
    milliseconds patience;
    // Asked at every tick, about the thread that waits.
    std::function<bool()> isTerminated = {};
  };
  // Every rank's part of a round, by rank.
  std::vector<std::string> exchange(Round round, std::string part, std::optional<Deadline> deadline);

  // Returns the failure that stands, which may be an earlier one.
  Error fail(const Error& error);
  // Fails on account of the first rank that left, if one has.
  void failIfAnyLeft();
  std::optional<Error> failure();
  std::vector<Peer> peers();
  void stop();

 private:
  using Parts = std::vector<std::optional<std::string>>;
  std::unique_ptr<Connection> reachHub(Clock::time_point deadline);
  void serve();
  void handle(Frame& frame);
  void noteLeft(int rank);
  Error failLocked(const Error& error);
  Error lostPeer() const;
  static Error timedOut(const std::string& ranks, const Deadline& deadline);

  const Membership membership_;
  const std::function<Progress()> onTick_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<Connection> connection_;
  std::string roster_;
  std::map<Round, Parts> rounds_;
  std::vector<Peer> peers_;
  int firstToLeave_ = -1;
  std::optional<Error> failure_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace warpstep::group
