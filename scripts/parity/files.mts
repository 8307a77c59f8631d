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
const ADAM_W = { lr: 1e-3, betas: [0.9, 0.99], eps: 1e-8, weightDecay: 0.05 } satisfies ws.OptimizerOptions;
// Of a float64 step's length, as models.py allows a gradient.
const STEP_TOLERANCE = 1e-11;

const loadFrom = async (directory: string, name: string) =>
  (await ws.load(join(directory, `${name}.safetensors`))).tensors;

/** One small matrix in each dtype. */
function dtypeSamples(): ws.StateDict {
  const pairs = ROWS.flat().flatMap((value) => [value, 2 * value]);
  const sample = (dtype: ws.DType) => ws.tensor(dtype === 'complex64' ? pairs : ROWS, { dtype, shape: [2, 3] });
  return Object.fromEntries(DTYPES.map((dtype) => [dtype, sample(dtype)]));
}

export const computeFiles = (): Case[] => [describe('safetensors', { rows: ROWS, adamW: ADAM_W }, dtypeSamples())];

const contentsOf = async (tensor?: ws.Tensor) => tensor && [tensor.dtype, tensor.shape, await tensor.read()];

async function readSamples(directory: string) {
  const tensors = await loadFrom(directory, 'samples');
  for (const [name, tensor] of Object.entries(dtypeSamples())) {
    if (!isDeepStrictEqual(await contentsOf(tensors[name]), await contentsOf(tensor)))
      throw new Error(`MISMATCH reading ${name} from Python's safetensors file`);
  }
  console.log(`read Python's safetensors file in ${DTYPES.length} dtypes`);
}

async function readResNet(directory: string) {
  const model = new ResNet({ depth: 18, classes: 1000 });
  model.loadStateDict(await loadFrom(directory, 'resnet18'));
  const { images, logits } = await loadFrom(directory, 'resnet18-results');
  const [actual, expected] = [await model.eval().forward(images).read('float64'), await logits.read('float64')];
  const allowed = LOGIT_TOLERANCE * Math.max(...expected.map(Math.abs));
  const error = Math.max(...expected.map((value, i) => Math.abs(actual[i] - value))) / allowed;
  if (!(error <= 1)) throw new Error(`MISMATCH: ResNet-18's logits are off by ${error} times what is allowed`);
  console.log(`loaded torchvision's ResNet-18; its logits' worst error is ${error.toFixed(2)} of what is allowed`);
}

const distance = (a: ws.Tensor, b: ws.Tensor) => ws.scope(() => ws.sqrt(ws.sum(ws.pow(ws.sub(a, b), 2)))).item();

async function resumeTrainingRun(directory: string) {
  const [before, state, { images, labels }, after] = await Promise.all(
    ['before', 'adamw', 'batch', 'after'].map((name) => loadFrom(directory, `run-${name}`)),
  );
  const model = new ResNet({ depth: 18, classes: 10, dtype: 'float64' });
  model.loadStateDict(before);
  const optimizer = new ws.FusedAdam(model.parameters(), ADAM_W);
  optimizer.loadNamedStateDict(model.namedParameters(), state);
  ws.gradients(model.parameters(), () => ws.crossEntropy(model.forward(images), labels));
  optimizer.step();
  let worst = 0;
  for (const [name, { value }] of model.namedParameters()) {
    const error = (await distance(value, after[name])) / (STEP_TOLERANCE * (await distance(before[name], after[name])));
    if (!(error <= 1)) throw new Error(`MISMATCH: the step of ${name} is off by ${error} times what is allowed`);
    worst = Math.max(worst, error);
  }
  console.log(`resumed PyTorch's AdamW run; the next step's worst error is ${worst.toFixed(2)} of what is allowed`);
}

/** Throws if a file from Python does not read as it should. */
export async function readPythonFiles(directory: string) {
  await readSamples(directory);
  await readResNet(directory);
  await resumeTrainingRun(directory);
}
