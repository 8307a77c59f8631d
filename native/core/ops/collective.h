#pragma once

#include "core/ops/op.h"

namespace warpstep {

WS_NAMED_ENUM(CollectiveKind, AllGather, AllReduce, ReduceScatter, Broadcast)
WS_NAMED_ENUM(Reduction, Sum, Mean, Min, Max)

using Reducible = TypeList<float, Half, BFloat16, double, int32_t, int64_t, uint8_t, int8_t>;

// `count` is one rank's share: an all-gather receives, and a reduce-scatter sends, worldSize times as many elements.
struct Collective {
  CollectiveKind kind;
  Reduction reduction;
  int root;
  int64_t count;
  Dense send, receive;
  // Set to 1 if the group failed, for the work queued behind this.
  int32_t* failed;

  bool reduces() const { return kind == CollectiveKind::AllReduce || kind == CollectiveKind::ReduceScatter; }
};

}  // namespace warpstep
