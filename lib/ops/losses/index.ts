export {
  countPositives,
  type FocalOptions,
  type GradOptions,
  sigmoidFocalLoss,
  sigmoidFocalLossWithGrad,
  softmaxFocalLoss,
  type SoftmaxFocalOptions,
  softmaxFocalLossWithGrad,
} from './focal.js';
