import * as ws from 'warpstep';
import { gpu } from '../../helpers/devices.mjs';

const groups = {};
for (const device of gpu ? ['cpu', gpu] : ['cpu'])
  groups[device] = await ws.initProcessGroup({ rank: 0, worldSize: 1, device });

export default {
  ProcessGroup: {
    refuses: ['allGather', 'allReduce', 'reduceScatter', 'broadcast'].map((collective) => ({
      shapes: [[3]],
      fn: (x, { device }) => groups[device][collective](x),
    })),
  },
  initProcessGroup: 'takes no tensor',
};
