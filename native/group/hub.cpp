#include "group/hub.h"

#include <algorithm>

namespace warpstep::group {
namespace {

constexpr milliseconds kTimeToSayHello{10000}, kTimeToFlush{2000};
constexpr size_t kSpareVisitors = 128;

// Takes the same time wherever the first difference is.
bool matches(const std::string& offered, const Digest& expected) {
  if (offered.size() != expected.size()) return false;
  volatile char difference = 0;
  for (size_t i = 0; i < expected.size(); ++i) difference = difference | (offered[i] ^ expected[i]);
  return difference == 0;
}

}  // namespace

Hub::Hub(const Endpoint& endpoint, Admission admission)
    : admission_(std::move(admission)),
      listener_(listenOn(endpoint)),
      port_(listener_->localEndpoint().port),
      members_(admission_.answers.size()),
      roster_(members_.size(), '\0') {
  thread_ = std::thread([this] { ignoringErrors([&] { serve(); }); });
}

Hub::~Hub() {
  stopping_ = true;
  thread_.join();
}

void Hub::serve() {
  auto nextPing = Clock::now(), giveUp = Clock::time_point::max();
  while (Clock::now() < giveUp) {
    waitForTraffic();
    const bool stopping = stopping_;
    admitVisitors();
    for (size_t rank = 0; rank < members_.size(); ++rank) hearMember(int(rank));
    if (Clock::now() >= nextPing) {
      broadcast({FrameType::Ping});
      nextPing = Clock::now() + kHeartbeat;
    }
    if (stopping && isFlushed()) return;
    if (stopping) giveUp = std::min(giveUp, Clock::now() + kTimeToFlush);
  }
}

void Hub::waitForTraffic() {
  std::vector<pollfd> interests;
  if (listener_) interests.push_back({listener_->descriptor(), POLLIN, 0});
  for (const auto& visitor : visitors_) interests.push_back(visitor.connection->interest());
  for (const auto& member : members_) {
    if (member.connection) interests.push_back(member.connection->interest());
  }
  poll(interests.data(), interests.size(), int(kTick.count()));
}

void Hub::admitVisitors() {
  // A few at a time, so that a flood cannot push a rank out before its hello has been read.
  for (size_t i = 0; listener_ && i < kSpareVisitors / 4; ++i) {
    auto connection = acceptFrom(*listener_);
    if (!connection) break;
    visitors_.push_back({std::move(connection), Clock::now() + kTimeToSayHello});
  }
  for (auto& visitor : visitors_) {
    const auto frames = visitor.connection->receive(kMaxPayloadBeforeJoining);
    if (!frames.empty())
      greet(visitor, frames.front());
    else if (visitor.connection->hasEnded() || Clock::now() > visitor.deadline)
      visitor.connection.reset();
  }
  const auto gone = [](const Visitor& visitor) { return !visitor.connection; };
  visitors_.erase(std::remove_if(visitors_.begin(), visitors_.end(), gone), visitors_.end());
  while (visitors_.size() > members_.size() + kSpareVisitors) visitors_.pop_front();
}

void Hub::greet(Visitor& visitor, const Frame& hello) {
  auto connection = std::move(visitor.connection);
  const auto refuse = [&](const std::string& reason) {
    connection->send(
        failureFrame({"ERR_INVALID_ARGUMENT", "initProcessGroup: rank 0 turned this process away: " + reason}));
  };
  const std::string rank = std::to_string(hello.rank);
  const auto& [challenge, answers] = admission_;
  if (hello.type == FrameType::Challenge)
    return connection->send({FrameType::Challenge, 0, 0, 0, {challenge.begin(), challenge.end()}});
  if (hello.type != FrameType::Hello) return;
  if (size_t(hello.rank) >= members_.size())
    return refuse("there is no rank " + rank + " at the job's world size, " + std::to_string(members_.size()));
  if (!matches(hello.payload, answers[hello.rank])) return refuse("its token differs from the job's");
  if (hello.a != members_.size()) {
    return refuse("the job's world size is " + std::to_string(members_.size()) + ", not " + std::to_string(hello.a));
  }
  if (roster_[hello.rank]) return refuse("rank " + rank + " has already joined, so it is a duplicate");
  roster_[hello.rank] = 1;
  for (const auto& news : badNews_) connection->send(news);
  members_[hello.rank].connection = std::move(connection);
  broadcast({FrameType::Roster, 0, 0, 0, roster_});
}

void Hub::hearMember(int rank) {
  Member& member = members_[rank];
  if (!member.connection) return;
  member.connection->flush();
  for (Frame& frame : member.connection->receive(kMaxPayload)) {
    frame.rank = rank;
    const Frame& last = member.progress;
    if (frame.type == FrameType::Progress &&
        (frame.a != last.a || frame.b != last.b || frame.payload != last.payload)) {
      broadcast(member.progress = frame);
    } else if (frame.type == FrameType::Part || frame.type == FrameType::Failure) {
      broadcast(frame);
    }
  }
  if (member.connection->hasEnded() || member.connection->silence() > kSilenceLimit) {
    // The job is ending, so whoever comes next is looking for the one after it.
    if (roster_.find('\0') == std::string::npos) listener_.reset();
    member.connection.reset();
    broadcast({FrameType::Left, rank});
  }
}

// Rank 0 hears last: once it has, it may exit and take the hub with it.
void Hub::broadcast(const Frame& frame) {
  if (badNews_.empty() && (frame.type == FrameType::Failure || frame.type == FrameType::Left))
    badNews_.push_back(frame);
  for (int rank = int(members_.size()) - 1; rank >= 0; --rank) {
    const auto& connection = members_[rank].connection;
    if (!connection) continue;
    if (frame.type == FrameType::Part && rank == frame.rank)
      connection->send({frame.type, rank, frame.a, frame.b});
    else
      connection->send(frame);
  }
}

bool Hub::isFlushed() const {
  return std::none_of(members_.begin(), members_.end(),
                      [](const Member& member) { return member.connection && member.connection->hasUnsent(); });
}

}  // namespace warpstep::group
