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
export { scope } from './runtime/scope.js';
export { currentStream, Stream, StreamEvent, synchronize, withStream } from './runtime/stream.js';

export { empty, fromBytes, fromPointer, full, randn, tensor, zeros } from './tensor/create.js';
export type { DType } from './tensor/dtype.js';
export type { HostArray, HostData, Nested } from './tensor/host-data.js';
export type { Shape } from './tensor/shape.js';
export { type Scalar, Tensor, type TensorOptions } from './tensor/tensor.js';

export { type AdamState, adamStep, type AdamStepOptions, reversibleAdamStep, undoAdamStep } from './ops/adam.js';
export type { AdamOptions, Parameter } from './ops/adam-options.js';
export {
  type ForwardOutputOptions,
  syncBnBackwardData,
  syncBnBackwardParam,
  syncBnForwardMean,
  syncBnForwardOutput,
  syncBnForwardVar,
} from './ops/batch-norm-stages.js';
export { add, mul, relu, reluBackward } from './ops/elementwise.js';
export {
  countPositives,
  type FocalOptions,
  type GradOptions,
  sigmoidFocalLoss,
  sigmoidFocalLossWithGrad,
  softmaxFocalLoss,
  type SoftmaxFocalOptions,
  softmaxFocalLossWithGrad,
} from './ops/focal.js';
export { checkFinite, copyMany } from './ops/lists.js';
export { matmul } from './ops/matmul.js';
export { argmax, indexSelect, softmax, sum } from './ops/rows.js';

export type { ReduceOp } from './distributed/communicator.js';
export { type GroupOption, initProcessGroup, ProcessGroup } from './distributed/process-group.js';
export type { ProcessGroupOptions } from './distributed/rendezvous.js';

export type { OptimizerStats } from './training/adam/control.js';
export { FusedAdam } from './training/adam/fused-adam.js';
export type { OptimizerOptions, ParameterGroup, ShardedAdamOptions } from './training/adam/options.js';
export { ShardedAdam } from './training/adam/sharded-adam.js';
export { type Checkpoint, load } from './training/checkpoint/load.js';
export { save } from './training/checkpoint/save.js';
export type { StateDict } from './training/state-dict.js';
export { type BatchNormSaved, SyncBatchNorm, type SyncBatchNormOptions } from './training/sync-batch-norm.js';
