// The few numbers that steer an optimizer. They live on the device, so a whole step replays as one graph.
import { type StateReader, VERSION_KEY } from '../checkpoint/state-dict.js';
import type { Range } from '../runtime/arguments.js';
import { outsideCapture } from '../runtime/capture.js';
import type { Resources } from '../runtime/owned.js';
import { startAll } from '../runtime/promises.js';
import { fill } from '../tensor/copy.js';
import { BYTES } from '../tensor/dtype.js';
import { read, upload } from '../tensor/host-transfer.js';
import { segment, type View } from '../tensor/view.js';
import { GroupTable } from './group-table.js';
import { type Configuration, SCALES } from './options.js';
import { COUNTERS, FLAGS, holdNumbers } from './records.js';
import type { Setting } from './settings.js';

export const FORMAT_VERSION = 2;

type Counter = (typeof COUNTERS.fields)[number];

const WHOLE: Range = { words: 'an integer of at least 0', has: (x) => Number.isSafeInteger(x) && x >= 0 };
const RANGES: Partial<Record<Counter, Range>> = {
  grad_norm: { words: 'a number', has: () => true },
  last_scale: SCALES,
  scale_to_regain: SCALES,
};

/** The counters that version 1 lacks, for a scale with nothing to regain. */
function startingFrom(scale: number): Partial<Record<Counter, number>> {
  return { last_scale: scale, scale_to_regain: scale, regain_after: 0, regain_on_trial: 0 };
}

export interface OptimizerStats {
  /** Steps taken; skipped ones do not count. */
  steps: number;
  skippedSteps: number;
  lossScale: number;
  /** Of the latest unscaled gradients, before clipping; undefined if the optimizer has not measured one. */
  gradNorm: number | undefined;
}

export class Control {
  readonly counters: View;
  readonly groups: GroupTable;
  readonly lossScale: View;
  readonly skipFlag: View;
  readonly flags: View;
  readonly #version: View;
  readonly #configuration: Configuration;

  constructor(configuration: Configuration, owner: Resources) {
    const { parameters, initialScale } = configuration;
    const hold = holdNumbers.bind(undefined, configuration, owner);
    const anyWide = parameters.some(({ grad }) => grad.dtype === 'float64');
    this.#configuration = configuration;
    this.counters = hold([COUNTERS.length], 'float64', COUNTERS.encode(startingFrom(initialScale)));
    this.groups = new GroupTable(configuration, owner);
    this.lossScale = hold([], anyWide ? 'float64' : 'float32', [initialScale]);
    this.flags = hold([FLAGS.length], 'int32', FLAGS.encode({ anyFrozen: Number(this.groups.anyFrozen) }));
    this.skipFlag = segment(this.flags, FLAGS.at.skipped, []);
    this.#version = hold([], 'int32', [FORMAT_VERSION]);
  }

  /** Reading 16-bit values to see whether the user has changed them would add 2 bytes to a step's 30. */
  watchValues(): void {
    const watcher = (forGood: boolean) => {
      if (forGood) this.stopWatchingValues();
      else this.#setFlag('valuesWritten', 1);
    };
    const mastered = this.#configuration.parameters.filter(({ value }) => BYTES[value.dtype] === 2);
    for (const storage of new Set(mastered.map(({ value }) => value.storage))) storage.watchWrites(watcher);
  }

  /** From now on every step, replayed ones too, reads the values. */
  stopWatchingValues(): void {
    outsideCapture(() => {
      this.#setFlag('valuesUnwatched', 1);
    });
  }

  #setFlag(flag: keyof typeof FLAGS.at, value: number): void {
    if (!this.flags.storage.released) fill('writing a parameter', segment(this.flags, FLAGS.at[flag], []), value);
  }

  assign(op: string, group: number, name: Setting, value: unknown): void {
    this.groups.set(op, group, name, value);
    if (name === 'frozen') this.#noteFrozenGroups();
  }

  #noteFrozenGroups(): void {
    this.#setFlag('anyFrozen', Number(this.groups.anyFrozen));
    // Steps have not looked at what was written to a frozen group's values.
    this.#setFlag('valuesWritten', 1);
  }

  stats(): Promise<OptimizerStats> {
    const reads = startAll(
      [this.counters, this.lossScale],
      (view) => read('stats', view, 'float64') as Promise<Float64Array>,
    );
    return reads.then(([counters, [lossScale]]) => {
      const [steps, skippedSteps] = [counters[COUNTERS.at.step], counters[COUNTERS.at.skipped_steps]];
      const measured = this.#configuration.measuresNorm && steps + skippedSteps > 0;
      return { steps, skippedSteps, lossScale, gradNorm: measured ? counters[COUNTERS.at.grad_norm] : undefined };
    });
  }

  state(): [string, View][] {
    return [
      [VERSION_KEY, this.#version],
      ...COUNTERS.fields.map((key): [string, View] => [key, segment(this.counters, COUNTERS.at[key], [])]),
      ['loss_scale', this.lossScale],
      ...this.groups.state(),
    ];
  }

  /** Checks its part of a state dict, and returns what loads it. */
  prepareLoad(op: string, reader: StateReader, version: number): () => void {
    const take = (key: string, range: Range) => reader.takeNumbers(key, [], 'float', range)[0];
    const scale = take('loss_scale', SCALES);
    const counters = version === 1 ? startingFrom(scale) : {};
    for (const key of COUNTERS.fields) counters[key] ??= take(key, RANGES[key] ?? WHOLE);
    const loadGroups = this.groups.prepareLoad(op, reader, version, counters.step as number);
    return () => {
      upload(op, this.counters, new Float64Array(COUNTERS.encode(counters)), 'float64');
      // A fixed scale is a setting, which the caller may also be multiplying by.
      if (this.#configuration.growthInterval > 0) fill(op, this.lossScale, scale);
      loadGroups();
      this.#noteFrozenGroups();
    };
  }
}
