// The command line of train.mts.
import { parseArgs } from 'node:util';
import type { Recipe } from './trainer.mjs';

const MODELS = {
  small: { shape: { depth: 18, width: 16, channels: 48, headDepth: 1 }, batch: 8, lr: 3e-3, epochs: 4 },
  resnet18: { shape: { depth: 18 }, batch: 8, lr: 3e-4, epochs: 12 },
  resnet50: { shape: { depth: 50 }, batch: 8, lr: 3e-4, epochs: 12 },
} satisfies Record<string, Omit<Recipe, 'dtype'>>;

const DTYPES = ['bfloat16', 'float16', 'float32', 'float64'] as const;

export const USAGE = `Trains RetinaNet. Options:
  --data DIR         a Pascal VOC folder; without it, scenes made of Fashion-MNIST's images
  --model NAME       small, resnet18 or resnet50 (resnet50 with --data, else small)
  --epochs N         ${MODELS.small.epochs} for small, else ${MODELS.resnet50.epochs}; with 0 it only scores
  --batch N          images in a step, over all ranks (${MODELS.resnet50.batch})
  --size N           larger images are shrunk until their longer side is this (640)
  --dtype NAME       ${DTYPES.join(', ')} (bfloat16 on a GPU, else float32)
  --weights FILE     start from a ResNet's or a RetinaNet's safetensors file
  --checkpoint FILE  saved after each epoch and on Ctrl-C
  --resume           go on from --checkpoint
  --picture FILE     where validation images are drawn with their boxes, as PNG (detections.png)`;

function wholeNumber(name: string, text: string | undefined, lowest: number): number | undefined {
  if (text === undefined) return undefined;
  if (!/^\d{1,9}$/.test(text) || Number(text) < lowest)
    throw new Error(`--${name} takes a whole number of at least ${lowest}, not "${text}"`);
  return Number(text);
}

function choice<T extends string>(name: string, text: string | undefined, choices: readonly T[]): T | undefined {
  if (text === undefined || choices.includes(text as T)) return text as T | undefined;
  throw new Error(`--${name} takes one of ${choices.join(', ')}, not "${text}"`);
}

export function readOptions() {
  const [text, flag] = [{ type: 'string' }, { type: 'boolean' }] as const;
  const files = { data: text, weights: text, checkpoint: text, picture: text };
  const { values } = parseArgs({
    options: { ...files, model: text, epochs: text, batch: text, size: text, dtype: text, resume: flag, help: flag },
  });
  for (const [name, value] of Object.entries(values)) if (value === '') throw new Error(`--${name} is empty`);
  if (values.resume && !values.checkpoint) throw new Error('--resume needs --checkpoint FILE');
  const names = Object.keys(MODELS) as (keyof typeof MODELS)[];
  const model = choice('model', values.model, names) ?? (values.data ? 'resnet50' : 'small');
  return {
    ...values,
    ...MODELS[model],
    model,
    epochs: wholeNumber('epochs', values.epochs, 0) ?? MODELS[model].epochs,
    batch: wholeNumber('batch', values.batch, 1) ?? MODELS[model].batch,
    size: wholeNumber('size', values.size, 32) ?? 640,
    dtype: choice('dtype', values.dtype, DTYPES),
    picture: values.picture ?? 'detections.png',
  };
}

export type Options = ReturnType<typeof readOptions>;
