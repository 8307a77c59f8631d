import * as ws from 'warpstep';

const NO_TENSOR = 'takes no tensor';
const cube = (x) => ws.mul(ws.mul(x, x), x);

function cubeOnAnotherStream(x, { device }) {
  const stream = new ws.Stream(device);
  const result = ws.withStream(stream, () => cube(x));
  ws.currentStream(device).wait(stream.record());
  stream.dispose();
  return result;
}

export default {
  scope: [{ shapes: [[3]], fn: (x) => ws.scope(() => cube(x)) }],
  withStream: [{ shapes: [[3]], fn: cubeOnAnotherStream }],
  Graph: { refuses: { shapes: [[3]], fn: (x, { device }) => ws.Graph.capture(() => cube(x), device).result } },
  Stream: NO_TENSOR,
  StreamEvent: NO_TENSOR,
  WarpstepError: NO_TENSOR,
  currentStream: NO_TENSOR,
  defaultDevice: NO_TENSOR,
  deviceName: NO_TENSOR,
  devices: NO_TENSOR,
  memoryStats: NO_TENSOR,
  resetPeakMemory: NO_TENSOR,
  synchronize: NO_TENSOR,
};
