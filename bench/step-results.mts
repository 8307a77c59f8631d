// What is recorded of a whole training step, and its tables.
import { gibibytes, milliseconds, ratioOf, seconds, type Table, times, verdict } from './harness/format.mjs';
import { bestBy, type PeerResult } from './harness/peer.mjs';

export interface StepFigures {
  calledUs: number;
  replayedUs: number;
  /** The step's convolutions and their gradients, replayed by themselves. */
  convolutionUs: number;
  /** From the start of the process to the first loss. */
  firstStepSeconds: number;
  /** Of the called and the replayed step, with weights, optimizer state and data. */
  peakBytes: number;
}

export interface StepResult {
  name: string;
  /** How many times as fast as PyTorch's best the replayed step must be. */
  target: number;
  ours?: StepFigures;
  error?: string;
  peer?: PeerResult;
}

const MOST_CALLED_OVER_REPLAYED = 1.15;
const MOST_FIRST_STEP_SECONDS = 10;

const atMost = (value?: number, limit?: number) =>
  value === undefined || limit === undefined ? undefined : value <= limit;

/** Whatever needs a figure that is missing is undefined. */
export function assessStep(step: StepResult) {
  const { ours, target, peer: { variants = [] } = {} } = step;
  const [eager, compiled] = ['eager', 'compile'].map((name) => variants.find((variant) => variant.name === name));
  // Without the compiled step, the fastest that is left would flatter us.
  const bestUs = compiled?.replayedUs === undefined ? undefined : bestBy(variants, 'replayedUs')?.replayedUs;
  const speedUp = ratioOf(bestUs, ours?.replayedUs);
  const calledOverReplayed = ratioOf(ours?.calledUs, ours?.replayedUs);
  return {
    ...step,
    eagerUs: eager?.calledUs,
    bestUs,
    peerPeakBytes: compiled?.peakBytes,
    speedUp,
    calledOverReplayed,
    met: {
      speed: atMost(target, speedUp),
      called: atMost(calledOverReplayed, MOST_CALLED_OVER_REPLAYED),
      start: atMost(ours?.firstStepSeconds, MOST_FIRST_STEP_SECONDS),
      memory: atMost(ours?.peakBytes, compiled?.peakBytes),
    },
  };
}

export type AssessedStep = ReturnType<typeof assessStep>;

export const stepTable = (steps: AssessedStep[]): Table => [
  ['Milliseconds', 'Called', 'Replayed', 'Convolutions', 'The rest', 'PyTorch eager', 'PyTorch best', 'Speed-up'],
  ...steps.map(({ name, ours, eagerUs, bestUs, speedUp }) => [
    name,
    ...[ours?.calledUs, ours?.replayedUs, ours?.convolutionUs].map(milliseconds),
    ...[ours && ours.replayedUs - ours.convolutionUs, eagerUs, bestUs].map(milliseconds),
    ours ? times(speedUp) : 'FAILED',
  ]),
];

export const stepTargetsTable = (steps: AssessedStep[]): Table => [
  ['Measure', 'Reached', 'Target', 'Met'],
  ...steps.flatMap(({ name, target, ours, speedUp, calledOverReplayed, peerPeakBytes, met }) => [
    [`${name}: speed-up`, times(speedUp), `at least ${times(target)}`, verdict(met.speed)],
    [
      'called over replayed',
      times(calledOverReplayed),
      `at most ${times(MOST_CALLED_OVER_REPLAYED)}`,
      verdict(met.called),
    ],
    ['first step', seconds(ours?.firstStepSeconds), `within ${MOST_FIRST_STEP_SECONDS} s`, verdict(met.start)],
    ['peak memory', gibibytes(ours?.peakBytes), `PyTorch's ${gibibytes(peerPeakBytes)}`, verdict(met.memory)],
  ]),
];
