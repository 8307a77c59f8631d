#pragma once

#include <mutex>
#include <optional>
#include <vector>

#include "math/random.h"

namespace warpstep::group {

// How far a rank has come through the calls and replays that all ranks must make alike.
struct Position {
  uint64_t steps = 0, replays = 0;
  // A call adds 1 and a replay scrambles it, so it tells one history from another. JavaScript holds it as a number.
  uint64_t turn = 0;
};

// This rank's latest positions, to compare with those of ranks that are behind it. Any thread may use it.
class Sequence {
 public:
  // Calls pair up across ranks by their turns, so those of ranks that have replayed different graphs never do.
  uint64_t takeTurn() {
    std::lock_guard lock(mutex_);
    const Position before = now_;
    advance({before.steps + 1, before.replays, before.turn + 1});
    return before.turn;
  }

  // Ranks number their graphs alike.
  void noteReplay(uint64_t graph) {
    std::lock_guard lock(mutex_);
    advance({now_.steps + 1, now_.replays + 1, scramble(now_.turn + scramble(graph)) >> 12});
  }

  Position now() {
    std::lock_guard lock(mutex_);
    return now_;
  }

  // Empty if this rank has not come that far, or did too long ago.
  std::optional<Position> after(uint64_t steps) {
    std::lock_guard lock(mutex_);
    const Position& kept = history_[steps % history_.size()];
    return kept.steps == steps ? std::optional(kept) : std::nullopt;
  }

 private:
  void advance(const Position& next) { history_[next.steps % history_.size()] = now_ = next; }

  std::mutex mutex_;
  Position now_;
  // Many times more replays than a stream's queue holds, which bounds how far a rank can run ahead.
  std::vector<Position> history_ = std::vector<Position>(1 << 14);
};

}  // namespace warpstep::group
