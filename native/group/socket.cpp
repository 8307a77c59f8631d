#include "group/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>
#include <system_error>
#include <utility>

namespace warpstep::group {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
constexpr int kConnectWaitMs = 1000;
constexpr milliseconds kHangUpWait{1000};

auto parse(const Endpoint& endpoint) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  const int status = getaddrinfo(endpoint.address.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found);
  require(status == 0, "expected a numeric address");
  return std::unique_ptr<addrinfo, void (*)(addrinfo*)>(found, freeaddrinfo);
}

int openSocket(const addrinfo& address) {
  const int descriptor = socket(address.ai_family, SOCK_STREAM | kSocketFlags, 0);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "cannot open a socket");
  return descriptor;
}

void enable(const Socket& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.descriptor(), level, option, &on, sizeof on);
}

bool isTransient(int error) { return error == EAGAIN || error == EINTR; }

Endpoint endpointOf(int descriptor, decltype(getsockname) query) {
  sockaddr_storage address{};
  socklen_t length = sizeof address;
  char host[NI_MAXHOST] = "", port[NI_MAXSERV] = "0";
  query(descriptor, reinterpret_cast<sockaddr*>(&address), &length);
  getnameinfo(reinterpret_cast<sockaddr*>(&address), length, host, sizeof host, port, sizeof port,
              NI_NUMERICHOST | NI_NUMERICSERV);
  return {host, std::stoi(port)};
}

}  // namespace

Endpoint Socket::localEndpoint() const { return endpointOf(descriptor_, getsockname); }
Endpoint Socket::peerEndpoint() const { return endpointOf(descriptor_, getpeername); }

Connection::Connection(int descriptor) : Socket(descriptor) { enable(*this, IPPROTO_TCP, TCP_NODELAY); }

void Connection::send(const Frame& frame) {
  const Header header{kMagic, frame.type, uint16_t(frame.rank), frame.a, frame.b, frame.payload.size()};
  outbox_.append(reinterpret_cast<const char*>(&header), sizeof header).append(frame.payload);
  flush();
}

void Connection::flush() {
  while (hasUnsent()) {
    const ssize_t count = ::send(descriptor(), outbox_.data() + sent_, outbox_.size() - sent_, MSG_NOSIGNAL);
    if (count < 0 && isTransient(errno)) return;
    // Only reading finds the end, so that what the peer sent before it went is not lost.
    sent_ = count < 0 ? outbox_.size() : sent_ + count;
  }
  outbox_.clear();
  sent_ = 0;
}

std::vector<Frame> Connection::receive(size_t maxPayload) {
  const auto now = Clock::now();
  if (now - std::exchange(lastListened_, now) > kLongestTick) lastHeard_ = now;
  char piece[1 << 16];
  while (!ended_ && inbox_.size() <= sizeof(Header) + maxPayload) {
    const ssize_t count = recv(descriptor(), piece, sizeof piece, 0);
    if (count < 0 && isTransient(errno)) break;
    ended_ = count <= 0;
    if (ended_) break;
    inbox_.append(piece, count);
    lastHeard_ = Clock::now();
  }
  std::vector<Frame> frames;
  size_t used = 0;
  while (inbox_.size() - used >= sizeof(Header)) {
    Header header{};
    memcpy(static_cast<void*>(&header), inbox_.data() + used, sizeof header);
    if (header.magic != kMagic || header.length > maxPayload) {
      ended_ = true;
      break;
    }
    if (inbox_.size() - used - sizeof header < header.length) break;
    frames.push_back(
        {header.type, header.rank, header.a, header.b, inbox_.substr(used + sizeof header, header.length)});
    used += sizeof header + header.length;
  }
  inbox_.erase(0, used);
  return frames;
}

void Connection::hangUp() {
  shutdown(descriptor(), SHUT_WR);
  for (const auto deadline = Clock::now() + kHangUpWait; !ended_ && Clock::now() < deadline; receive(kMaxPayload)) {
    pollfd readable{descriptor(), POLLIN, 0};
    poll(&readable, 1, int(kTick.count()));
  }
}

std::unique_ptr<Socket> listenOn(const Endpoint& endpoint) {
  const auto address = parse(endpoint);
  auto listener = std::make_unique<Socket>(openSocket(*address));
  enable(*listener, SOL_SOCKET, SO_REUSEADDR);
  if (bind(listener->descriptor(), address->ai_addr, address->ai_addrlen) != 0 ||
      listen(listener->descriptor(), SOMAXCONN) != 0) {
    const int error = errno;
    throw Error("ERR_INVALID_ARGUMENT",
                "initProcessGroup: rank 0 cannot listen on " + endpoint.text() + ": " +
                    std::generic_category().message(error) +
                    (error == EADDRINUSE ? "; another job, or another rank 0, has that port" : ""));
  }
  return listener;
}

std::unique_ptr<Connection> acceptFrom(const Socket& listener) {
  const int descriptor = accept4(listener.descriptor(), nullptr, nullptr, kSocketFlags);
  return descriptor < 0 ? nullptr : std::make_unique<Connection>(descriptor);
}

std::unique_ptr<Connection> tryConnect(const Endpoint& endpoint) {
  const auto address = parse(endpoint);
  auto connection = std::make_unique<Connection>(openSocket(*address));
  if (connect(connection->descriptor(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS)
    return nullptr;
  pollfd writable{connection->descriptor(), POLLOUT, 0};
  if (poll(&writable, 1, kConnectWaitMs) != 1 || writable.revents != POLLOUT) return nullptr;
  // While nobody listens on a local port, the system may pick that very port for our end, which then talks to itself.
  if (connection->localEndpoint().text() != connection->peerEndpoint().text()) return connection;
  // A reset frees the port at once for rank 0.
  const linger reset{1, 0};
  setsockopt(connection->descriptor(), SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
  return nullptr;
}

}  // namespace warpstep::group
