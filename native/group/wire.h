// The control channel's frames: a 32-byte little-endian header, then its payload.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string>

#include "core/error.h"

namespace warpstep::group {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

constexpr uint32_t kMagic = 0x32535057;  // "WPS2"
constexpr size_t kMaxPayload = 1 << 20, kMaxPayloadBeforeJoining = 64;

// Both ends speak at least this often from a thread of their own, so that silence means death and not busy JavaScript.
constexpr milliseconds kHeartbeat{1000}, kSilenceLimit{7000}, kTick{25};

// A longer gap between two turns of such a thread means that this process was paused, so its peers are not to blame.
constexpr milliseconds kLongestTick{2000};

// A job's random challenge, or a rank's answer to it, which takes the token. lib/distributed/challenge.ts makes both.
using Digest = std::array<char, 32>;

enum class FrameType : uint16_t {
  Hello = 1,  // a: world size; payload: `rank`'s answer
  Roster,     // payload: a byte for each rank, 1 if it has joined
  Part,       // a, b: the round; payload: `rank`'s contribution, which its own copy leaves out
  Failure,    // a: the code's place in kFailureCodes; payload: the message
  Progress,   // a, b: how many collectives `rank` has launched and finished; payload: its Position
  Left,       // `rank` is gone
  Ping,
  Challenge,  // empty to ask for it, on a connection that the reply ends
};

struct Header {
  uint32_t magic = kMagic;
  FrameType type;
  uint16_t rank;
  uint64_t a, b, length;
};
static_assert(sizeof(Header) == 32);

struct Frame {
  FrameType type;
  int rank = 0;
  uint64_t a = 0, b = 0;
  std::string payload = {};
};

constexpr const char* kFailureCodes[] = {"ERR_PEER_LOST",        "ERR_TIMEOUT", "ERR_COLLECTIVE_MISMATCH",
                                         "ERR_INVALID_ARGUMENT", "ERR_CUDA",    "ERR_DEVICE_UNAVAILABLE"};

inline Frame failureFrame(const Error& error) {
  Frame frame{FrameType::Failure, 0, 0, 0, error.what()};
  for (size_t i = 0; i < std::size(kFailureCodes); ++i) {
    if (std::string(error.code()) == kFailureCodes[i]) frame.a = i;
  }
  return frame;
}

inline Error failureOf(const Frame& frame) {
  return {kFailureCodes[frame.a < std::size(kFailureCodes) ? frame.a : 0], frame.payload};
}

}  // namespace warpstep::group
