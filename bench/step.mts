// Measures one whole training step, in a process of its own so that its start-up time and peak memory are its own.
import * as ws from 'warpstep';
import { numberOption, parseCommand, requireGpu, runCommand, select, writeJson } from './harness/command.mjs';
import { PACES, paceFor, repeat, timeCalls, timeReplays } from './harness/timing.mjs';
import { STEP_ROWS } from './rows.mjs';
import type { StepFigures } from './step-results.mjs';
import { convolutionsOf } from './workloads/convolutions.mjs';
import { shrinkStep } from './workloads/index.mjs';
import { createStep } from './workloads/step.mjs';

const USAGE = `Usage: node bench/step.mjs ResNet|RetinaNet [options]
Prints warpstep's figures for one whole step as JSON. bench/run.mjs shows them beside PyTorch's.
  --steps N      only make N called steps and exit, for a profiler
  --seconds S    how long each figure is timed for (1)`;

// V8 takes about this long to optimise the host's side of a step.
const WARM_UP_STEPS = 50;

/** The larger of a called and a captured step's peaks, each with its own scratch. */
function peakBytesOf(call: () => void) {
  ws.resetPeakMemory();
  call();
  const called = ws.memoryStats();
  const graph = ws.Graph.capture(call);
  const captured = ws.memoryStats();
  graph.dispose();
  const graphScratchBytes = captured.scratchBytes - called.scratchBytes;
  return Math.max(called.peakBytes + called.scratchBytes, captured.peakBytes + graphScratchBytes);
}

await runCommand(async () => {
  const { values: options, positionals } = parseCommand(USAGE, {
    steps: { type: 'string' },
    seconds: { type: 'string' },
  });
  const chosen = select(STEP_ROWS, positionals);
  if (chosen.length !== 1) throw new Error(USAGE);
  const profiledSteps = numberOption('--steps', options.steps, 1);
  const pace = options.smoke ? PACES.smoke : paceFor(numberOption('--seconds', options.seconds, 0));
  requireGpu(options.smoke);

  const { images, loss, optimizer, run } = createStep(options.smoke ? shrinkStep(chosen[0].spec) : chosen[0].spec);
  const call = () => {
    run().dispose();
  };
  const firstLoss = await run().item();
  const firstStepSeconds = performance.now() / 1000;
  if (profiledSteps !== undefined) {
    for (let step = 1; step < profiledSteps; step++) call();
    await ws.synchronize();
    return [];
  }

  if (!options.smoke) repeat(call, WARM_UP_STEPS);
  const calledUs = await timeCalls(call, pace);
  const peakBytes = peakBytesOf(call);
  const replayedUs = await timeReplays(call, pace);

  // A step that skipped its update, or diverged, could be a fast one.
  const [lastLoss, { skippedSteps }] = [await run().item(), await optimizer.stats()];
  if (!(lastLoss < firstLoss) || skippedSteps > 0)
    throw new Error(`the loss on one batch went from ${firstLoss} to ${lastLoss}, with ${skippedSteps} steps skipped`);

  const convolutions = convolutionsOf(loss, images);
  convolutions();
  const convolutionUs = await timeReplays(convolutions, pace);

  const figures: StepFigures = { calledUs, replayedUs, convolutionUs, firstStepSeconds, peakBytes };
  writeJson(options.json, figures);
  console.log(JSON.stringify(figures));
  return [];
});
