import * as ws from 'warpstep';

export const CHANNELS_LAST = [0, 2, 3, 1];

/** A loss whose gradient with respect to `y` is `dy`, whatever the loss's own value. */
export const withUpstream = (y, dy) =>
  ws.differentiable((input) => ({ output: ws.zeros([], { device: input.device }), backward: () => [dy] }))(y);

export const isChannelsLast = (image) => ws.scope(() => image.permute(CHANNELS_LAST).isContiguous);
