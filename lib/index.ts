/// <reference lib="esnext.disposable" preserve="true" />
export {
  defaultDevice,
  type Device,
  deviceName,
  devices,
  memoryStats,
  type MemoryStats,
  resetPeakMemory,
} from './runtime/device.js';
export { type ErrorCode, WarpstepError } from './runtime/errors.js';
export { Graph } from './runtime/graph.js';
export type { OpResults } from './runtime/results.js';
export { scope } from './runtime/scope.js';
export { currentStream, Stream, StreamEvent, synchronize, withStream } from './runtime/stream.js';

export * from './tensor/create.js';
export type { DType } from './tensor/dtype.js';
export type { HostArray, HostData, Nested } from './tensor/host-data.js';
export type { NestedValues } from './tensor/nested.js';
export type { Shape } from './tensor/shape.js';
export { type Scalar, Tensor, type TensorOptions } from './tensor/tensor.js';

export * from './autograd/index.js';
export * from './optim/index.js';
export {
  type ForwardOutputOptions,
  syncBnBackwardData,
  syncBnBackwardParam,
  syncBnForwardMean,
  syncBnForwardOutput,
  syncBnForwardVar,
} from './ops/batch-norm/stages.js';
export * from './ops/general/index.js';
export * from './ops/losses/index.js';
export * from './ops/boxes/index.js';
export * from './ops/images/index.js';
export * from './ops/random/index.js';
export * from './ops/kernel/index.js';
export { matmul } from './ops/matmul.js';
export { checkFinite, type CheckFiniteOptions, copyMany } from './ops/lists.js';

export * from './distributed/index.js';

export * from './checkpoint/index.js';
export { type BatchNormSaved, SyncBatchNorm, type SyncBatchNormOptions } from './nn/sync-batch-norm.js';
