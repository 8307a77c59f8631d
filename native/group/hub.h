#pragma once

#include <atomic>
#include <deque>
#include <thread>

#include "group/socket.h"

namespace warpstep::group {

// A recorded hello is of no use in another job, whose challenge differs, nor to another rank.
struct Admission {
  Digest challenge;
  // By rank.
  std::vector<Digest> answers;
};

// The rendezvous, a thread in rank 0's process. It admits each rank once, relays their frames to one another, and
// announces those that go. It takes no part in what they agree on.
class Hub {
 public:
  Hub(const Endpoint& endpoint, Admission admission);
  // Delivers what has been relayed so far.
  ~Hub();

  int port() const { return port_; }

 private:
  struct Member {
    std::unique_ptr<Connection> connection;
    // The latest that was relayed.
    Frame progress{FrameType::Progress};
  };
  struct Visitor {
    std::unique_ptr<Connection> connection;
    Clock::time_point deadline;
  };

  void serve();
  void waitForTraffic();
  void admitVisitors();
  void greet(Visitor& visitor, const Frame& hello);
  void hearMember(int rank);
  void broadcast(const Frame& frame);
  bool isFlushed() const;

  const Admission admission_;
  std::unique_ptr<Socket> listener_;
  const int port_;
  std::vector<Member> members_;
  std::string roster_;
  std::deque<Visitor> visitors_;
  // The first failure or departure, for ranks that join after it.
  std::vector<Frame> badNews_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace warpstep::group
