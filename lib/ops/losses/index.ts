export {
  countPositives,
  type FocalOptions,
  sigmoidFocalLoss,
  sigmoidFocalLossWithGrad,
  softmaxFocalLoss,
  type SoftmaxFocalOptions,
  softmaxFocalLossWithGrad,
} from './focal.js';
export type { GradOptions, LossWithGrad, Reduction } from './loss.js';
