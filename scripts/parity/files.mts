// Safetensors files in both directions. files.py checks ours, and writes the ones that are read here.
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import * as ws from 'warpstep';
import { ResNet } from '../../examples/detection/resnet.mjs';
import { type Case, describe } from './case.mjs';
import { DTYPES } from './kernels.mjs';

const ROWS = [
  [0, 1, 2],
  [3, 5, 112],
];
// 256 float32 roundings, as compare.py allows a kernel.
const LOGIT_TOLERANCE = 256 * 2 ** -24;

/** One small matrix in each dtype. */
function dtypeSamples(): ws.StateDict {
  const pairs = ROWS.flat().flatMap((value) => [value, 2 * value]);
  const sample = (dtype: ws.DType) => ws.tensor(dtype === 'complex64' ? pairs : ROWS, { dtype, shape: [2, 3] });
  return Object.fromEntries(DTYPES.map((dtype) => [dtype, sample(dtype)]));
}

export const computeFiles = (): Case[] => [describe('safetensors', { rows: ROWS }, dtypeSamples())];

const contentsOf = async (tensor?: ws.Tensor) => tensor && [tensor.dtype, tensor.shape, await tensor.read()];

async function readSamples(directory: string) {
  const { tensors } = await ws.load(join(directory, 'samples.safetensors'));
  for (const [name, tensor] of Object.entries(dtypeSamples())) {
    if (!isDeepStrictEqual(await contentsOf(tensors[name]), await contentsOf(tensor)))
      throw new Error(`MISMATCH reading ${name} from Python's safetensors file`);
  }
  console.log(`read Python's safetensors file in ${DTYPES.length} dtypes`);
}

async function readResNet(directory: string) {
  const model = new ResNet({ depth: 18, classes: 1000 });
  model.loadStateDict((await ws.load(join(directory, 'resnet18.safetensors'))).tensors);
  const { images, logits } = (await ws.load(join(directory, 'resnet18-results.safetensors'))).tensors;
  const [actual, expected] = [await model.eval().forward(images).read('float64'), await logits.read('float64')];
  const allowed = LOGIT_TOLERANCE * Math.max(...expected.map(Math.abs));
  const error = Math.max(...expected.map((value, i) => Math.abs(actual[i] - value))) / allowed;
  if (!(error <= 1)) throw new Error(`MISMATCH: ResNet-18's logits are off by ${error} times what is allowed`);
  console.log(`loaded torchvision's ResNet-18; its logits' worst error is ${error.toFixed(2)} of what is allowed`);
}

/** Throws if a file from Python does not read as it should. */
export async function readPythonFiles(directory: string) {
  await readSamples(directory);
  await readResNet(directory);
}
