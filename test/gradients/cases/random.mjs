import * as ws from 'warpstep';

/** A new generator for each evaluation, so that all of them have one mask. */
function dropped(x, { device }) {
  const generator = new ws.RandomGenerator(1, { device });
  try {
    return ws.dropout(x, { p: 0.4, generator });
  } finally {
    generator.dispose();
  }
}

export default {
  dropout: [
    { shapes: [[3, 5]], fn: dropped },
    { shapes: [[2, 3, 2]], fn: (x, placement) => dropped(x.permute([2, 0, 1]), placement) },
  ],
  RandomGenerator: 'takes no tensor',
  rand: 'takes no tensor',
  randn: 'takes no tensor',
  tensor: 'takes no tensor',
  fromBytes: 'takes no tensor',
  fromPointer: 'takes no tensor',
  empty: 'takes no tensor',
  zeros: 'takes no tensor',
  full: 'takes no tensor',
};
