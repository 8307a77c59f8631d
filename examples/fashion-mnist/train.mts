// Trains a classifier on Fashion-MNIST, in mixed precision on a GPU. It runs unchanged on several ranks:
//   npx warpstep run --nproc 2 examples/fashion-mnist/train.mjs
import { accessSync, constants, existsSync } from 'node:fs';
import { dirname } from 'node:path';
import { parseArgs } from 'node:util';
import * as ws from 'warpstep';
import { loadCheckpoint } from './checkpoint.mjs';
import { PIXELS, readDataset, shuffled } from './dataset.mjs';
import { createNetwork, predict, trainer } from './network.mjs';

const BATCH = 128;
const STEPS_BETWEEN_CHECKS = 20;

async function main() {
  const { values: args } = parseArgs({
    options: {
      data: { type: 'string' }, // a folder with the full IDX set
      epochs: { type: 'string', default: '8' },
      checkpoint: { type: 'string' }, // saved after each epoch and on Ctrl-C
      resume: { type: 'boolean' }, // go on from --checkpoint
    },
  });
  if (!/^[1-9]\d*$/.test(args.epochs)) throw new Error(`--epochs takes a whole number above 0, not "${args.epochs}"`);
  if (args.resume && !args.checkpoint) throw new Error('--resume needs --checkpoint FILE');
  if (args.checkpoint && !args.resume && existsSync(args.checkpoint))
    throw new Error(`${args.checkpoint} exists; add --resume to go on from it, or remove it`);

  const { training, validation } = readDataset(args.data);
  const stepsPerEpoch = Math.floor(training.labels.length / BATCH);
  if (stepsPerEpoch === 0) throw new Error(`training takes at least ${BATCH} images`);

  const group = await ws.initProcessGroup();
  const log = group.rank === 0 ? console.log : () => undefined;
  if (args.checkpoint && group.rank === 0) accessSync(dirname(args.checkpoint), constants.W_OK);
  const onGpu = group.device !== 'cpu';
  const dtype = onGpu ? 'float16' : 'float32';
  log(`training on ${group.device} (${ws.deviceName()}) in ${dtype}, ${group.worldSize} rank(s)`);

  const network = createNetwork({ dtype });
  const optimizer = new ws.FusedAdam(network.parameters(), { lr: 1e-3, lossScale: onGpu ? 'dynamic' : 1 });
  const train = trainer(network, optimizer, BATCH / group.worldSize);
  const toImages = (pixels: Uint8Array) =>
    ws.scope(() => ws.mul(ws.tensor(pixels, { dtype }).reshape([-1, PIXELS]), 1 / 255));
  const images = toImages(training.images);
  const labels = ws.tensor(training.labels);

  // The whole step is recorded once. Each replay trains on this rank's share of whichever rows `batch` names.
  const batch = ws.zeros([BATCH], { dtype: 'int32' });
  const rows = batch.slice(0, group.rank, BATCH, group.worldSize);
  const trainStep = ws.Graph.capture(() => train(ws.indexSelect(images, rows), ws.indexSelect(labels, rows)));

  // Ranks must stop at the same step, so they share the news of a Ctrl-C.
  const interrupted = ws.zeros([], { dtype: 'int32' });
  if (args.checkpoint) process.on('SIGINT', () => interrupted.fill(1));

  let step = args.resume && args.checkpoint ? await loadCheckpoint(args.checkpoint, network, optimizer) : 0;
  while (step < Number(args.epochs) * stepsPerEpoch) {
    const epoch = Math.floor(step / stepsPerEpoch) + 1;
    const order = shuffled(training.labels.length, epoch);
    do {
      const first = (step % stepsPerEpoch) * BATCH;
      batch.write(order.subarray(first, first + BATCH));
      trainStep.replay();
    } while (++step % stepsPerEpoch !== 0 && step % STEPS_BETWEEN_CHECKS !== 0);

    group.allReduce(interrupted, { op: 'max' });
    const stopping = (await interrupted.item()) === 1;
    const epochEnded = step % stepsPerEpoch === 0;
    if (epochEnded) log(`epoch ${epoch}/${args.epochs}  loss ${(await trainStep.result.item()).toFixed(4)}`);
    if (args.checkpoint && group.rank === 0 && (epochEnded || stopping))
      await ws.saveState(args.checkpoint, { network, optimizer, step });
    if (stopping) {
      log(`saved step ${step} to ${args.checkpoint ?? ''}; go on with --resume`);
      return group.close();
    }
  }

  const predicted = await predict(network, toImages(validation.images)).read('int32');
  const correct = predicted.filter((label, i) => label === validation.labels[i]).length;
  log(`validation accuracy ${(correct / predicted.length).toFixed(3)}`);
  return group.close();
}

await main().catch((error: unknown) => {
  console.error(error instanceof Error ? error.message : error);
  process.exitCode = 1;
});
