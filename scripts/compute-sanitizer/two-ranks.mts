// Launches the kernels that only a group reaches.
import * as ws from 'warpstep';

const group = await ws.initProcessGroup({ device: 'cuda' });
const layer = new ws.SyncBatchNorm(5);
const { output, saved } = layer.forward(ws.randn([3 + group.rank, 5, 7], { device: group.device }));
layer.backward(output, saved);
new ws.ShardedAdam(layer.parameters()).step();
await group.barrier();
await group.close();
