#include "group/session.h"

#include <algorithm>
#include <utility>

#include "math/random.h"

namespace warpstep::group {
namespace {

// A peer may exit the moment its half of a collective is done, a little before this rank's half is.
constexpr milliseconds kGrace{1000};
// When every rank has launched a collective, a device is more likely busy than stuck.
constexpr milliseconds kShortestWaitForDevices{60000};
constexpr uint64_t kAgreementRounds = 0;

Membership atPortOf(const std::unique_ptr<Hub>& hub, Membership membership) {
  if (hub) membership.hub.port = hub->port();
  return membership;
}

}  // namespace

Session::Session(Device& device, Membership membership, std::unique_ptr<Transport> transport)
    : faults_(device.faults()),
      onCpu_(device.isCpu()),
      transport_(std::move(transport)),
      hub_(membership.rank == 0 ? std::make_unique<Hub>(membership.hub, membership.worldSize, membership.key)
                                : nullptr),
      channel_(atPortOf(hub_, membership), [this] { return watch(); }) {}

void Session::connect(const std::string& libraryPath) {
  try {
    channel_.join();
    agree(takeTurn(), onCpu_ ? "initProcessGroup on the CPU" : "initProcessGroup on a GPU");
    transport_->connect(*this, libraryPath);
  } catch (...) {
    throwFailure(currentError());
  }
}

void Session::throwFailure(const Error& error) {
  *told_ = true;
  throw channel_.fail(error);
}

std::vector<std::string> Session::agree(uint64_t turn, const std::string& description, const std::string& note,
                                        std::optional<milliseconds> patience, std::function<bool()> isTerminated) {
  try {
    const auto parts = channel_.exchange(
        {kAgreementRounds, turn}, description + '\0' + note,
        Channel::Deadline{description, patience.value_or(membership().timeout), std::move(isTerminated)});
    const auto descriptionOf = [&](size_t rank) { return parts[rank].substr(0, parts[rank].find('\0')); };
    std::vector<std::string> notes;
    for (size_t rank = 0; rank < parts.size(); ++rank) {
      if (descriptionOf(rank) != descriptionOf(0)) {
        throw Error("ERR_COLLECTIVE_MISMATCH", "the ranks disagree: rank 0 called " + descriptionOf(0) + ", but rank " +
                                                   std::to_string(rank) + " called " + descriptionOf(rank));
      }
      notes.push_back(parts[rank].substr(parts[rank].find('\0') + 1));
    }
    return notes;
  } catch (...) {
    throwFailure(currentError());
  }
}

void Session::expectHealthy() {
  channel_.failIfAnyLeft();
  if (const auto failure = channel_.failure()) throwFailure(*failure);
}

void Session::countLaunch(uint64_t collective) {
  std::lock_guard lock(historyMutex_);
  const uint64_t before = launched_++;
  history_[(before + 1) % history_.size()] = scramble(history_[before % history_.size()] + collective);
}

// Replays do not wait for agreement, so whichever rank is ahead finds out a moment later.
void Session::failIfReplaysDiffer() {
  const auto peers = channel_.peers();
  std::unique_lock lock(historyMutex_);
  const std::string differing = nameRanks(int(peers.size()), [&](int rank) {
    const Peer& peer = peers[rank];
    return peer.launched > 0 && launched_ - peer.launched < history_.size() &&
           history_[peer.launched % history_.size()] != peer.history;
  });
  lock.unlock();
  if (differing.empty()) return;
  channel_.fail({"ERR_COLLECTIVE_MISMATCH", "the ranks disagree: rank " + std::to_string(membership().rank) + " and " +
                                                differing + " replayed different graphs with collectives"});
}

Progress Session::progress() {
  const uint64_t finished = __atomic_load_n(&transport_->signals().finished, __ATOMIC_ACQUIRE);
  std::lock_guard lock(historyMutex_);
  return {launched_, finished, history_[launched_ % history_.size()]};
}

Progress Session::watch() {
  const Progress now = progress();
  failIfReplaysDiffer();
  const bool wasPaused = Clock::now() - std::exchange(lastTick_, Clock::now()) > kLongestTick;
  if (wasPaused || now.finished >= now.launched || now.finished != lastFinished_) lastAdvance_ = Clock::now();
  lastFinished_ = now.finished;
  const auto stalled = Clock::now() - lastAdvance_;
  if (stalled < std::min(kGrace, membership().timeout) || now.finished >= now.launched) return now;
  failIfStuck(now, stalled);
  if (channel_.failure()) abortOnce();
  return now;
}

void Session::failIfStuck(Progress now, Clock::duration stalled) {
  const auto peers = channel_.peers();
  const auto abandoned = [&](const Peer& peer) { return peer.left && peer.finished < now.launched; };
  if (std::any_of(peers.begin(), peers.end(), abandoned)) return channel_.failIfAnyLeft();
  if (const auto failure = transport_->asyncFailure()) return void(channel_.fail(*failure));

  const milliseconds timeout = membership().timeout;
  const std::string late = nameRanks(
      int(peers.size()), [&](int rank) { return rank != membership().rank && peers[rank].launched <= now.finished; });
  if (!late.empty() && stalled > timeout) {
    channel_.fail({"ERR_TIMEOUT", late + " did not replay a graph with collectives within " +
                                      std::to_string(timeout.count()) + " ms"});
  } else if (const auto limit = std::max(timeout, kShortestWaitForDevices); stalled > limit) {
    channel_.fail({"ERR_TIMEOUT", "a collective that every rank launched did not finish within " +
                                      std::to_string(limit.count()) + " ms"});
  }
}

void Session::abortOnce() {
  if (aborting_.valid()) return;
  // In this order, so that no kernel ends early without the work behind it, and the next read, knowing.
  const Progress now = progress();
  if (now.finished < now.launched) reportLate(*channel_.failure());
  __atomic_store_n(&transport_->signals().aborted, 1, __ATOMIC_SEQ_CST);
  aborting_ = std::async(std::launch::async, [this] { transport_->abort(); });
}

void Session::leave() {
  std::call_once(left_, [&] {
    const auto done = [&](const Peer& peer) { return peer.left || peer.finished >= launched_; };
    auto deadline = Clock::now() + membership().timeout;
    while (!channel_.failure() && Clock::now() < deadline) {
      const Progress now = progress();
      const auto peers = channel_.peers();
      // The watchdog has the deadline for this rank's own work.
      if (now.finished < now.launched)
        deadline = Clock::now() + membership().timeout;
      else if (std::all_of(peers.begin(), peers.end(), done))
        break;
      std::this_thread::sleep_for(milliseconds(1));
    }
    channel_.stop();
    hub_.reset();
    ignoringErrors([&] {
      abortOnce();
      aborting_.wait();
    });
  });
}

}  // namespace warpstep::group
