#include "group/channel.h"

#include <algorithm>

namespace warpstep::group {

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

void Channel::join() {
  const auto deadline = Clock::now() + membership_.timeout;
  const auto& [rank, worldSize, hub, key, timeout] = membership_;
  std::unique_lock lock(mutex_);
  while (!connection_) {
    lock.unlock();
    auto connection = tryConnect(hub);
    lock.lock();
    if (failure_) throw *failure_;
    connection_ = std::move(connection);
    if (connection_) break;
    if (Clock::now() > deadline) throw failLocked(timedOut("rank 0", {"initProcessGroup on " + hub.text(), timeout}));
    changed_.wait_for(lock, kTick);
  }
  connection_->send({FrameType::Hello, rank, uint64_t(worldSize), 0, {key.begin(), key.end()}});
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

    if (progress.launched != told.launched || progress.finished != told.finished || now >= nextHeartbeat) {
      told = progress;
      nextHeartbeat = now + kHeartbeat;
      connection_->send(
          {FrameType::Progress, membership_.rank, told.launched, told.finished, std::to_string(told.history)});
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
  } else if (frame.type == FrameType::Progress) {
    static_cast<Progress&>(peers_[frame.rank]) = {frame.a, frame.b, strtoull(frame.payload.c_str(), nullptr, 10)};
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
