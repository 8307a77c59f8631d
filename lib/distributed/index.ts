export type { ReduceOp } from './communicator.js';
export { type GroupOption, initProcessGroup, ProcessGroup } from './process-group.js';
export type { ProcessGroupOptions } from './rendezvous.js';
