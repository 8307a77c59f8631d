// Non-blocking TCP that carries frames.
#pragma once

#include <poll.h>
#include <unistd.h>

#include <memory>
#include <vector>

#include "group/wire.h"

namespace warpstep::group {

// The address is numeric.
struct Endpoint {
  std::string address;
  int port;

  std::string text() const { return address + " port " + std::to_string(port); }
};

class Socket {
 public:
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(const Socket&) = delete;
  ~Socket() { ::close(descriptor_); }

  int descriptor() const { return descriptor_; }
  Endpoint localEndpoint() const;
  Endpoint peerEndpoint() const;

 private:
  int descriptor_;
};

class Connection : public Socket {
 public:
  explicit Connection(int descriptor);

  // Never waits: what the kernel does not take now goes with a later `flush`.
  void send(const Frame& frame);
  void flush();
  bool hasUnsent() const { return sent_ < outbox_.size(); }
  pollfd interest() const { return {descriptor(), short(POLLIN | (hasUnsent() ? POLLOUT : 0)), 0}; }

  // The frames that have arrived. A malformed one or a longer payload than `maxPayload` ends the connection.
  std::vector<Frame> receive(size_t maxPayload);
  // Ends this side, and waits a moment for the other to end too.
  void hangUp();
  bool hasEnded() const { return ended_; }
  Clock::duration silence() const { return lastListened_ - lastHeard_; }

 private:
  std::string inbox_, outbox_;
  size_t sent_ = 0;
  bool ended_ = false;
  Clock::time_point lastHeard_ = Clock::now(), lastListened_ = lastHeard_;
};

std::unique_ptr<Socket> listenOn(const Endpoint& endpoint);
// Each returns null when there is no connection to be had just now.
std::unique_ptr<Connection> acceptFrom(const Socket& listener);
std::unique_ptr<Connection> tryConnect(const Endpoint& endpoint);

}  // namespace warpstep::group
