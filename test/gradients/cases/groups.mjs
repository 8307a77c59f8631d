import * as ws from 'warpstep';
import { gpu } from '../../helpers/devices.mjs';

const groups = {};
for (const device of gpu ? ['cpu', gpu] : ['cpu'])
  groups[device] = await ws.initProcessGroup({ rank: 0, worldSize: 1, device });

const calling = (method, shape, options) => ({
  shapes: [shape],
  fn: (x, { device }) => groups[device][method](x, options),
});

// test/fixtures/distributed/checks/collectives.mjs has the gradients across several ranks.
export default {
  ProcessGroup: {
    differentiable: [
      calling('allGather', [2, 3]),
      calling('allGather', []),
      calling('reduceScatter', [2, 3]),
      calling('reduceScatter', [4], { op: 'mean' }),
    ],
    refuses: [calling('allReduce', [3]), calling('broadcast', [3]), calling('reduceScatter', [3], { op: 'max' })],
  },
  initProcessGroup: 'takes no tensor',
};
