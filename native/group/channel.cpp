#include "group/channel.h"

#include <algorithm>
#include <cstring>

namespace warpstep::group {

// An attempt gives up after a second, as when its first packet is lost.
constexpr int kConnectRetries = 6;

std::string nameRanks(int worldSize, const std::function<bool(int)>& pick) {
  std::string names;
  int count = 0;
  for (int rank = 0; rank < worldSize; ++rank) {
    if (pick(rank)) names += (count++ ? ", " : "") + std::to_string(rank);
  }
  return count == 0 ? "" : (count == 1 ? "rank " : "ranks ") + names;
}

Channel::Channel(Membership membership, std::function<Progress()> onTick)
    : membership_(std::move(membership)),
      onTick_(std::move(onTick)),
      roster_(membership_.worldSize, '\0'),
      peers_(membership_.worldSize) {}

std::string Channel::localAddress() {
  std::lock_guard lock(mutex_);
  return connection_ ? connection_->localEndpoint().address : membership_.hub.address;
}

std::unique_ptr<Connection> Channel::reachHub(Clock::time_point deadline) {
  for (;;) {
    auto connection = tryConnect(membership_.hub);
    std::unique_lock lock(mutex_);
    if (failure_) throw *failure_;
    if (Clock::now() > deadline)
      throw failLocked(timedOut("rank 0", {"initProcessGroup on " + membership_.hub.text(), membership_.timeout}));
    if (connection) return connection;
    changed_.wait_for(lock, kTick);
  }
}

std::string Channel::fetchChallenge() {
  const auto deadline = Clock::now() + membership_.timeout;
  const auto connection = reachHub(deadline);
  connection->send({FrameType::Challenge});
  for (;;) {
    pollfd interest = connection->interest();
    poll(&interest, 1, int(kTick.count()));
    connection->flush();
    const auto frames = connection->receive(kMaxPayloadBeforeJoining);
    if (!frames.empty() && frames[0].type == FrameType::Challenge) return frames[0].payload;
    std::lock_guard lock(mutex_);
    if (failure_) throw *failure_;
    if (!frames.empty() || connection->hasEnded() || connection->silence() > kSilenceLimit)
      throw failLocked(lostPeer());
    if (Clock::now() > deadline) throw failLocked(timedOut("rank 0", {"initProcessGroup", membership_.timeout}));
  }
}

void Channel::join(const Digest& answer) {
  const auto deadline = Clock::now() + membership_.timeout;
  const auto& [rank, worldSize, hub, timeout] = membership_;
  // The hub listened a moment ago, so it is not waited for again.
  auto connection = tryConnect(hub);
  for (int retries = 0; !connection && retries < kConnectRetries; ++retries) connection = tryConnect(hub);
  std::unique_lock lock(mutex_);
  if (failure_) throw *failure_;
  if (!connection) throw failLocked(lostPeer());
  connection_ = std::move(connection);
  connection_->send({FrameType::Hello, rank, uint64_t(worldSize), 0, {answer.begin(), answer.end()}});
  thread_ = std::thread([this] {
    try {
      serve();
    } catch (...) {
      fail(currentError());
    }
  });

  const auto complete = [&] { return roster_.find('\0') == std::string::npos; };
  changed_.wait_until(lock, deadline, [&] { return complete() || failure_ || firstToLeave_ >= 0; });
  if (complete()) return;
  if (firstToLeave_ >= 0) throw failLocked(lostPeer());
  const bool admitted = roster_[rank];
  throw failLocked(timedOut(nameRanks(worldSize, [&](int other) { return admitted ? !roster_[other] : other == 0; }),
                            {"initProcessGroup", timeout}));
}

std::vector<std::string> Channel::exchange(Round round, std::string part, std::optional<Deadline> deadline) {
  const auto began = Clock::now();
  const int worldSize = membership_.worldSize;
  std::unique_lock lock(mutex_);
  if (failure_) throw *failure_;
  require(connection_ && part.size() <= kMaxPayload, "the group is not connected, or the message is too long");
  Frame frame{FrameType::Part, membership_.rank, round.first, round.second, std::move(part)};
  connection_->send(frame);

  Parts& parts = rounds_.try_emplace(round, worldSize).first->second;
  const auto missing = [&](int rank) { return !parts[rank]; };
  while (std::count(parts.begin(), parts.end(), std::nullopt) > 0) {
    if (failure_) throw *failure_;
    for (int rank = 0; rank < worldSize; ++rank) {
      if (missing(rank) && peers_[rank].left) throw failLocked(lostPeer());
    }
    if (deadline && Clock::now() - began > deadline->patience)
      throw failLocked(timedOut(nameRanks(worldSize, missing), *deadline));
    if (deadline && deadline->isTerminated && deadline->isTerminated())
      throw failLocked({"ERR_PEER_LOST", "the thread of rank " + std::to_string(membership_.rank) + " was terminated"});
    // The channel's thread sends the rest of a long part too, but only from its next tick on.
    connection_->flush();
    changed_.wait_for(lock, connection_->hasUnsent() ? milliseconds(1) : kTick);
  }
  std::vector<std::string> all;
  for (auto& received : parts) all.push_back(std::move(*received));
  all[membership_.rank] = std::move(frame.payload);
  rounds_.erase(round);
  return all;
}

void Channel::serve() {
  Progress told;
  auto nextTick = Clock::now(), nextHeartbeat = nextTick;
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    pollfd interest = connection_->interest();
    const bool ended = peers_[0].left;
    lock.unlock();
    poll(&interest, ended ? 0 : 1, int(kTick.count()));
    const auto now = Clock::now();
    const bool ticks = now >= nextTick;
    const Progress progress = ticks ? onTick_() : told;
    if (ticks) nextTick = now + kTick;
    lock.lock();
    if (ended) continue;

    const bool moved = progress.launched != told.launched || progress.finished != told.finished ||
                       progress.position.steps != told.position.steps;
    if (moved || now >= nextHeartbeat) {
      told = progress;
      nextHeartbeat = now + kHeartbeat;
      const std::string position(reinterpret_cast<const char*>(&told.position), sizeof(Position));
      connection_->send({FrameType::Progress, membership_.rank, told.launched, told.finished, position});
    }
    connection_->flush();
    for (Frame& frame : connection_->receive(kMaxPayload)) handle(frame);
    // Without the hub, no rank can be heard.
    if (connection_->hasEnded() || connection_->silence() > kSilenceLimit) noteLeft(0);
    changed_.notify_all();
  }
}

void Channel::handle(Frame& frame) {
  if (frame.rank >= membership_.worldSize) return;
  if (frame.type == FrameType::Roster && frame.payload.size() == roster_.size()) {
    roster_ = frame.payload;
  } else if (frame.type == FrameType::Part && !failure_) {
    rounds_.try_emplace({frame.a, frame.b}, membership_.worldSize).first->second[frame.rank] = std::move(frame.payload);
  } else if (frame.type == FrameType::Failure && !failure_) {
    failure_ = failureOf(frame);
  } else if (frame.type == FrameType::Progress && frame.payload.size() == sizeof(Position)) {
    Progress& progress = peers_[frame.rank];
    progress = {frame.a, frame.b, {}};
    memcpy(static_cast<void*>(&progress.position), frame.payload.data(), sizeof(Position));
  } else if (frame.type == FrameType::Left) {
    noteLeft(frame.rank);
  }
}

void Channel::noteLeft(int rank) {
  if (firstToLeave_ < 0) firstToLeave_ = rank;
  peers_[rank].left = true;
  if (rank != 0) return;
  for (Peer& peer : peers_) peer.left = true;
}

Error Channel::lostPeer() const {
  if (!roster_[membership_.rank]) {
    return {"ERR_PEER_LOST", "rank 0 is gone, or what listens on " + membership_.hub.text() + " is not a warpstep job"};
  }
  return {"ERR_PEER_LOST", "rank " + std::to_string(firstToLeave_) +
                               " is gone: it has exited, been killed, closed the group or stopped answering"};
}

Error Channel::timedOut(const std::string& ranks, const Deadline& deadline) {
  return {"ERR_TIMEOUT",
          ranks + " did not reach " + deadline.call + " within " + std::to_string(deadline.patience.count()) + " ms"};
}

Error Channel::failLocked(const Error& error) {
  if (failure_) return *failure_;
  failure_ = error;
  if (connection_) connection_->send(failureFrame(error));
  changed_.notify_all();
  return error;
}

Error Channel::fail(const Error& error) {
  std::lock_guard lock(mutex_);
  return failLocked(error);
}

void Channel::failIfAnyLeft() {
  std::lock_guard lock(mutex_);
  if (firstToLeave_ >= 0) failLocked(lostPeer());
}

std::optional<Error> Channel::failure() {
  std::lock_guard lock(mutex_);
  return failure_;
}

std::vector<Peer> Channel::peers() {
  std::lock_guard lock(mutex_);
  return peers_;
}

void Channel::stop() {
  std::unique_lock lock(mutex_);
  if (stopping_) return;
  stopping_ = true;
  // Not a failure of the job, so the others are not told.
  if (!failure_) failure_ = Error("ERR_DISPOSED", "the process group has been closed");
  changed_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
  lock.lock();
  // Once the hub has seen this rank go, a new rendezvous on its port cannot be mistaken for a duplicate.
  if (connection_ && !peers_[0].left) connection_->hangUp();
  connection_.reset();
}

}  // namespace warpstep::group
