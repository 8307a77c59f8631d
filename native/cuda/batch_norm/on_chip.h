#pragma once

#include "core/ops/batch_norm.h"
#include "cuda/kernel/launch.cuh"
#include "cuda/kernel/prefetch.cuh"

namespace warpstep::cuda {

// Each returns false, having queued nothing, if the tensor or the device does not suit it.
bool launchOnChip(Stream& stream, const BatchNormForwardAlone& op);
bool launchOnChip(Stream& stream, const BatchNormBackwardAlone& op);
bool launchResident(Stream& stream, const BatchNormForwardAlone& op);
bool launchResident(Stream& stream, const BatchNormBackwardAlone& op);

// Brings a channel's entry of an optional table into L2, ahead of the per-channel step.
WS_DEVICE void prefetch(const ChannelTable& table, int64_t channel) {
  if (table) prefetchToL2(table.from(channel).data);
}

}  // namespace warpstep::cuda
