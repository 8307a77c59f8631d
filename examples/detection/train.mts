// Trains RetinaNet and scores it. `npm run detect -- --help` lists the options. It runs unchanged on several ranks:
//   npx warpstep run --nproc 2 examples/detection/train.mjs
import { accessSync, constants, existsSync, statSync } from 'node:fs';
import { dirname } from 'node:path';
import * as ws from 'warpstep';
import { averagePrecisions, meanOf } from './average-precision.mjs';
import { loadCheckpoint, loadWeights, saveCheckpoint } from './checkpoint.mjs';
import type { Dataset } from './dataset.mjs';
import { type Options, readOptions, USAGE } from './options.mjs';
import { writePicture } from './picture.mjs';
import { predict } from './predict.mjs';
import { composeScenes } from './scenes.mjs';
import { Trainer } from './trainer.mjs';
import { readVoc } from './voc.mjs';

/** Looking at the loss or for a Ctrl-C makes the host wait for the device, which would leave a GPU idle. */
const GPU_STEPS_BETWEEN_CHECKS = 50;
const SECONDS_BETWEEN_LINES = 10;

type Log = (line: string) => void;

const secondsSince = (start: number) => (performance.now() - start) / 1000;

/** Resolves to whether it reached the end. `save` is called after each epoch and on Ctrl-C. */
async function train(trainer: Trainer, group: ws.ProcessGroup, log: Log, save?: () => Promise<void>) {
  // Ranks must stop at the same step, so they share the news of a Ctrl-C.
  const interrupted = ws.zeros([], { dtype: 'int32' });
  const interrupt = () => interrupted.fill(1);
  if (save) process.on('SIGINT', interrupt);

  const { steps, stepsPerEpoch, step: firstStep } = trainer;
  const stepsBetweenChecks = group.device === 'cpu' ? 1 : GPU_STEPS_BETWEEN_CHECKS;
  const start = performance.now();
  let [lastLine, stopping] = [start, false];
  while (trainer.step < steps && !stopping) {
    const loss = await trainer.advance();
    const { step } = trainer;
    const epochEnded = step % stepsPerEpoch === 0;
    if (!epochEnded && step % stepsBetweenChecks !== 0) continue;

    group.allReduce(interrupted, { op: 'max' });
    stopping = (await interrupted.item()) === 1;
    if (epochEnded || secondsSince(lastLine) > SECONDS_BETWEEN_LINES) {
      const epoch = `${Math.ceil(step / stepsPerEpoch)}/${steps / stepsPerEpoch}`;
      log(`epoch ${epoch}  step ${step}/${steps}  loss ${(await loss.item()).toFixed(4)}`);
      lastLine = performance.now();
    }
    if (epochEnded || stopping) await save?.();
  }
  // A launcher passes the signal on, so a stopping rank may well get it twice.
  if (!stopping) process.off('SIGINT', interrupt);
  log(`trained ${trainer.step - firstStep} steps in ${secondsSince(start).toFixed(1)} s`);
  return !stopping;
}

async function score({ model, batch }: Trainer, { classes, validation }: Dataset, picture: string) {
  const detections = await predict(model.eval(), batch, validation);
  const truths = validation.map(({ objects }) => objects);
  const precisions = averagePrecisions(detections, truths, classes.length);
  precisions.forEach((precision, label) => {
    console.log(`  ${precision?.toFixed(3) ?? '    -'}  ${classes[label].replace(/\p{Cc}/gu, ' ')}`);
  });
  await writePicture(picture, validation, detections, classes);
  console.log(`drew predictions in ${picture}`);
  console.log(`AP50 ${meanOf(precisions).toFixed(3)}`);
}

/** Finds now what would otherwise fail, or be lost, after the training. */
function checkDestinations({ picture, checkpoint, resume }: Options) {
  for (const path of checkpoint ? [picture, checkpoint] : [picture]) {
    accessSync(dirname(path), constants.W_OK);
    if (statSync(path, { throwIfNoEntry: false })?.isDirectory()) throw new Error(`${path} is a folder; name a file`);
  }
  if (checkpoint && !resume && existsSync(checkpoint))
    throw new Error(`${checkpoint} exists; add --resume to go on from it, or remove it`);
}

async function run(options: Options, group: ws.ProcessGroup) {
  const { checkpoint, weights, picture } = options;
  const leads = group.rank === 0;
  const log: Log = leads ? console.log : () => undefined;
  if (leads) checkDestinations(options);

  const dataset = options.data ? await readVoc(options.data, options.size) : composeScenes();
  const { classes, training, validation } = dataset;
  const dtype = options.dtype ?? (group.device === 'cpu' ? 'float32' : 'bfloat16');
  const trainer = new Trainer(dataset, { ...options, dtype }, group);
  const settings = {
    model: options.model,
    classes: JSON.stringify(classes),
    images: String(training.length),
    batch: String(trainer.imagesPerStep),
  };
  if (checkpoint && options.resume) await loadCheckpoint(checkpoint, trainer, settings);
  else if (weights) log(`loaded ${await loadWeights(weights, trainer.model)} from ${weights}`);

  const canvas = `${trainer.batch.width}×${trainer.batch.height}`;
  log(`training ${options.model} on ${group.device} (${ws.deviceName()}) in ${dtype}, ${group.worldSize} rank(s)`);
  log(`${training.length} training and ${validation.length} validation images in ${canvas}, ${classes.length} classes`);
  const save = async () => {
    if (leads && checkpoint) await saveCheckpoint(checkpoint, trainer, settings);
  };
  const finished = await train(trainer, group, log, checkpoint ? save : undefined);
  if (!finished) log(`saved step ${trainer.step} to ${checkpoint ?? ''}; go on with --resume`);
  else if (leads) await score(trainer, dataset, picture);
}

try {
  const options = readOptions();
  if (options.help) {
    console.log(USAGE);
  } else {
    const group = await ws.initProcessGroup();
    await run(options, group);
    await group.close();
  }
} catch (error) {
  console.error(error instanceof Error ? error.message : error);
  process.exitCode = 1;
}
