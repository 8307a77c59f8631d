#include "group/session.h"

#include <algorithm>
#include <utility>

namespace warpstep::group {
namespace {

// A peer may exit the moment its half of a collective is done, a little before this rank's half is.
constexpr milliseconds kGrace{1000};
// When every rank has launched a collective, a device is more likely busy than stuck.
constexpr milliseconds kShortestWaitForDevices{60000};
constexpr milliseconds kLongestWaitForAbort{10000};
constexpr uint64_t kAgreementRounds = 0;

Membership atPortOf(const std::unique_ptr<Hub>& hub, Membership membership) {
  if (hub) membership.hub.port = hub->port();
  return membership;
}

}  // namespace

Session::Session(Device& device, Membership membership, std::optional<Admission> admission,
                 std::unique_ptr<Transport> transport)
    : faults_(device.faults()),
      onCpu_(device.isCpu()),
      transport_(std::move(transport)),
      hub_(admission ? std::make_unique<Hub>(membership.hub, std::move(*admission)) : nullptr),
      channel_(atPortOf(hub_, membership), [this] { return watch(); }) {}

void Session::connect(const Digest& answer, const std::string& libraryPath) {
  try {
    channel_.join(answer);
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

// Replays do not wait for agreement, so whichever rank is ahead finds out a moment later.
void Session::failIfSequencesDiffer() {
  const auto peers = channel_.peers();
  for (size_t rank = 0; rank < peers.size(); ++rank) {
    const Position& theirs = peers[rank].position;
    const auto ours = sequence_.after(theirs.steps);
    if (!ours || ours->turn == theirs.turn) continue;
    const std::string self = "rank " + std::to_string(membership().rank), other = "rank " + std::to_string(rank);
    const auto tally = [](const Position& position) {
      return std::to_string(position.replays) + " replays and " + std::to_string(position.steps - position.replays) +
             " calls";
    };
    channel_.fail(
        {"ERR_COLLECTIVE_MISMATCH",
         "the ranks disagree: " + self + " and " + other +
             (ours->replays == theirs.replays ? " replayed different graphs with collectives, or in another order"
                                              : " differ in where they replay graphs with collectives, with " +
                                                    tally(*ours) + " against " + tally(theirs))});
    return;
  }
}

Progress Session::progress() {
  const uint64_t finished = __atomic_load_n(&transport_->signals().finished, __ATOMIC_ACQUIRE);
  return {launched_, finished, sequence_.now()};
}

Progress Session::watch() {
  const Progress now = progress();
  failIfSequencesDiffer();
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
  if (aborted_) return;
  // In this order, so that no kernel ends early without the work behind it, and the next read, knowing.
  const Progress now = progress();
  if (now.finished < now.launched) reportLate(*channel_.failure());
  __atomic_store_n(&transport_->signals().aborted, 1, __ATOMIC_SEQ_CST);
  const auto aborted = std::make_shared<Latch>();
  std::thread([transport = transport_, aborted]() mutable {
    ignoringErrors([&] { transport->abort(); });
    transport.reset();
    aborted->open();
  }).detach();
  aborted_ = aborted;
}

void Session::awaitAbort() {
  if (aborted_) aborted_->waitFor(abortDeadline_ - Clock::now());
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
    ignoringErrors([&] { abortOnce(); });
    // From now, since an abort that the watchdog started has been waiting for graphs to be dropped.
    abortDeadline_ = Clock::now() + kLongestWaitForAbort;
  });
}

}  // namespace warpstep::group
