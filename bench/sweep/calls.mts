// Every public op, through the calls that users make.
import { CaseBuilder, type Size } from './builder.mjs';
import * as general from './general.mjs';
import * as images from './images.mjs';
import { lists } from './lists.mjs';
import * as losses from './losses.mjs';

const FAMILIES: Record<string, (cases: CaseBuilder) => void> = {
  unary: general.unary,
  binary: general.binary,
  reductions: general.reductions,
  softmax: general.softmax,
  'layer norm': general.layerNorm,
  indexing: general.indexing,
  matmul: general.matmul,
  'random numbers': general.randomNumbers,
  copies: general.copies,
  'class losses': losses.classLosses,
  'smooth L1': losses.regressionLosses,
  convolution: images.convolution,
  resampling: images.resampling,
  'batch norm': images.batchNorm,
  boxes: images.boxes,
  lists,
};

export const callCases = (size: Size, seed: number) =>
  Object.entries(FAMILIES).flatMap(([family, list], i) => {
    const builder = new CaseBuilder(family, size, seed + i);
    list(builder);
    return builder.cases;
  });
