export { concat, type ConcatOptions } from './concat.js';
export * from './elementwise.js';
export type { OutOptions } from './formula.js';
export { indexSelect } from './indexing.js';
export { layerNorm, type LayerNormOptions } from './layer-norm.js';
export {
  argmax,
  argmin,
  type ArgOptions,
  max,
  mean,
  min,
  type ReduceOptions,
  sum,
  type SumOptions,
} from './reductions.js';
export { logSoftmax, softmax, type SoftmaxOptions } from './softmax.js';
