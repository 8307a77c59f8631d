export { crossEntropy, type CrossEntropyOptions, crossEntropyWithGrad } from './cross-entropy.js';
export {
  countPositives,
  type FocalOptions,
  sigmoidFocalLoss,
  sigmoidFocalLossWithGrad,
  softmaxFocalLoss,
  type SoftmaxFocalOptions,
  softmaxFocalLossWithGrad,
} from './focal.js';
export type { GradOptions, LossWithGrad } from './loss.js';
export type { Reduction } from './outputs.js';
export { smoothL1Loss, type SmoothL1Options } from './smooth-l1.js';
