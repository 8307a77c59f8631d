// What bench/run.mts records, what follows from it, and its tables. The JSON holds only measurements and targets.
import type { RunDescription } from './harness/command.mjs';
import { figure, mebibytes, percent, ratioOf, type Table, times, verdict } from './harness/format.mjs';
import type { Figures } from './harness/measure.mjs';
import { bestBy, type PeerResult } from './harness/peer.mjs';
import type { Target } from './rows.mjs';
import type { StepResult } from './step-results.mjs';

export interface RowResult {
  name: string;
  targets: Target[];
  ours?: Figures;
  /** Of an AdamW row, with skipNonFinite left on. */
  oursByDefault?: Figures;
  error?: string;
  peer?: PeerResult;
}
export interface Results {
  run: RunDescription;
  /** In bytes per second. */
  copyBandwidth: { ours: number; peer?: number };
  steps: StepResult[];
  rows: RowResult[];
}

const SYNC_VARIANT = 'SyncBatchNorm';
const MOST_SLOWER_THAN_PYTORCH = 1.05;

/** The better of the two copies, so that a slow one of ours cannot flatter us. */
export const floorBandwidth = ({ copyBandwidth: { ours, peer = 0 } }: Results) => Math.max(ours, peer);

/** Each of PyTorch's figures is the best of any variant. Whatever needs a figure that is missing is undefined. */
export function assessRow(row: RowResult, bandwidth: number) {
  const { ours, peer: { variants = [] } = {} } = row;
  const fastestReplay = bestBy(variants, 'replayedUs');
  const us = {
    floor: ratioOf(ours?.bytes, bandwidth / 1e6),
    called: bestBy(variants, 'calledUs')?.calledUs,
    replayed: fastestReplay?.replayedUs,
  };
  const goals = row.targets.map((target) => {
    const reached = ratioOf(us[target.versus], ours?.[`${target.ours}Us`]);
    return { ...target, reached, met: reached === undefined ? undefined : reached >= target.ratio };
  });
  const slowdown = us.floor === undefined ? undefined : ratioOf(ours?.calledUs, us.replayed);
  return {
    ...row,
    floorUs: us.floor,
    ofFloor: ratioOf(us.floor, ours?.calledUs),
    peerCalledUs: us.called,
    peerReplayedUs: us.replayed,
    peerOfFloor: ratioOf(us.floor, us.replayed),
    peerFastest: fastestReplay?.name,
    peerExtraBytes: bestBy(variants, 'extraBytes')?.extraBytes,
    syncKernels: variants.find(({ name }) => name === SYNC_VARIANT),
    goals,
    met: goals.some(({ met }) => met === undefined) ? undefined : goals.every(({ met }) => met),
    keepsUp: slowdown === undefined ? undefined : slowdown <= MOST_SLOWER_THAN_PYTORCH,
  };
}

export type AssessedRow = ReturnType<typeof assessRow>;

export const assess = (results: Results) => results.rows.map((row) => assessRow(row, floorBandwidth(results)));

function describeTarget({ ours, versus, ratio }: Target): string {
  if (versus === 'floor') return `${Math.round(100 * ratio)}%`;
  return `${ours === 'replayed' ? 'replayed ' : ''}${ratio}× ${versus}`;
}

/** Times are in microseconds. */
export function tablesOf(rows: AssessedRow[]): Record<'speed' | 'cost' | 'adam-default' | 'sync-batch-norm', Table> {
  return {
    speed: [
      ['Workload', 'Floor', 'Called', 'Replayed', 'PyTorch', 'PT replayed', 'Target', 'Reached', 'Met', 'Within 5%'],
      ...rows.flatMap((row) =>
        row.goals.map((goal, i) => [
          i === 0 ? row.name : '',
          ...[row.floorUs, row.ours?.calledUs, row.ours?.replayedUs, row.peerCalledUs, row.peerReplayedUs].map((us) =>
            i === 0 ? figure(us) : '',
          ),
          describeTarget(goal),
          row.ours ? (goal.versus === 'floor' ? percent : times)(goal.reached) : 'FAILED',
          verdict(goal.met),
          verdict(row.keepsUp),
        ]),
      ),
    ],
    cost: [
      ['Workload', 'Host µs', 'Extra MiB', 'PyTorch MiB', 'PyTorch best'],
      ...rows.map(({ name, ours, peerExtraBytes, peerFastest = '-' }) => [
        name,
        figure(ours?.hostUs),
        mebibytes(ours?.extraBytes),
        mebibytes(peerExtraBytes),
        peerFastest,
      ]),
    ],
    'adam-default': [
      ['Workload', 'skipNonFinite off', 'Default, called', 'Default, replayed'],
      ...rows.flatMap(({ name, ours, oursByDefault: usual }) =>
        usual ? [[name, ...[ours?.calledUs, usual.calledUs, usual.replayedUs].map(figure)]] : [],
      ),
    ],
    'sync-batch-norm': [
      ['Workload', 'Called', 'PyTorch SyncBatchNorm', 'PT replayed'],
      ...rows.flatMap(({ name, ours, syncKernels: sync }) =>
        sync ? [[name, ...[ours?.calledUs, sync.calledUs, sync.replayedUs].map(figure)]] : [],
      ),
    ],
  };
}
