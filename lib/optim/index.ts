export { type AdamState, adamStep, type AdamStepOptions, reversibleAdamStep, undoAdamStep } from './single-steps.js';
export type { AdamOptions } from './settings.js';
export type { OptimizerStats } from './control.js';
export { FusedAdam } from './fused-adam.js';
export type { OptimizerOptions, ParameterGroup, ShardedAdamOptions } from './options.js';
export type { ParamGroup } from './param-groups.js';
export { ShardedAdam } from './sharded-adam.js';
