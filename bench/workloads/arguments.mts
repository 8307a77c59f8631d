// The arguments of a call as JSON. bench/peer/calls.py builds the same ones for PyTorch.
import * as ws from 'warpstep';
import { random, randomIntegers, randomLabels, sizeOf } from './data.mjs';

/** Stands for a tensor of random values. */
export interface TensorSpec {
  shape: number[];
  dtype: ws.DType;
  /** What a float tensor holds, if not normal values. */
  values?: 'positive' | 'probabilities' | 'boxes' | 'zeros';
  /** An integer tensor holds values from 0 to below this. */
  limit?: number;
  /** The dims from the outermost in memory to the innermost, if not in order. */
  order?: number[];
  /** The larger shape that the tensor is a corner of. */
  padded?: number[];
  /** How many of its elements are NaN, or labels out of range. */
  bad?: 'one' | 'all';
  /** It takes no gradient. */
  constant?: boolean;
}

export type Argument = TensorSpec | number | string | boolean | null | undefined | Argument[] | Options;
export interface Options {
  [name: string]: Argument;
}

export const CHANNELS_LAST = [0, 2, 3, 1];

const IMAGE_SIDE = 800;
const LONGEST_BOX_SIDE = 256;

export const isFloat = (dtype: ws.DType) => dtype.includes('float');

const isTensorSpec = (argument: Argument): argument is TensorSpec =>
  typeof argument === 'object' && argument !== null && 'shape' in argument;

/** A copy of `argument` with each tensor spec replaced, in depth-first order. */
export function replaceTensors(argument: Argument, replace: (spec: TensorSpec) => unknown): unknown {
  if (isTensorSpec(argument)) return replace(argument);
  if (Array.isArray(argument)) return argument.map((item) => replaceTensors(item, replace));
  if (typeof argument !== 'object' || argument === null) return argument;
  return Object.fromEntries(Object.entries(argument).map(([name, item]) => [name, replaceTensors(item, replace)]));
}

export function tensorSpecsIn(argument: Argument): TensorSpec[] {
  const specs: TensorSpec[] = [];
  replaceTensors(argument, (spec) => specs.push(spec));
  return specs;
}

function randomBoxes(shape: number[], dtype: ws.DType, seed: number) {
  const skipped = 4 * seed;
  const draws = randomIntegers(skipped + sizeOf(shape), 2 ** 16).slice(skipped);
  const corner = (i: number) => (draws[i] / 2 ** 16) * IMAGE_SIDE;
  const side = (i: number) => (0.1 + (0.9 * draws[i]) / 2 ** 16) * LONGEST_BOX_SIDE;
  const coordinates = Float32Array.from(draws, (_, i) => (i % 4 < 2 ? corner(i) : corner(i - 2) + side(i)));
  return ws.tensor(coordinates, { shape, dtype });
}

function randomValues(shape: number[], { dtype, values, limit = 2 }: TensorSpec, seed: number) {
  if (values === 'zeros') return ws.zeros(shape, { dtype });
  if (values === 'boxes') return randomBoxes(shape, dtype, seed);
  if (!isFloat(dtype)) return randomLabels(sizeOf(shape), limit, dtype).reshape(shape);
  const normal = random(shape, { dtype, seed });
  if (values === 'positive') return ws.add(ws.mul(normal, normal), 0.5);
  return values === 'probabilities' ? ws.softmax(normal) : normal;
}

export function createTensor(spec: TensorSpec, seed: number): ws.Tensor {
  const { shape, dtype, limit = 2, padded = shape, bad } = spec;
  const order = spec.order ?? [...shape.keys()];
  const [stored] = ws.scope(() => [
    randomValues(
      order.map((dim) => padded[dim]),
      spec,
      seed,
    ),
  ]);
  if (bad) {
    const spoiled = bad === 'one' ? stored.reshape([-1]).slice(0, 0, 1) : stored;
    spoiled.fill(isFloat(dtype) ? NaN : limit + 1);
  }
  const whole = spec.order ? stored.permute(shape.map((_, dim) => order.indexOf(dim))) : stored;
  return spec.padded ? shape.reduce((view, extent, dim) => view.slice(dim, 0, extent), whole) : whole;
}
