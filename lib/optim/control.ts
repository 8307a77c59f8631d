// The few numbers that steer an optimizer. They live on the device, so a whole step replays as one graph.
import { expectNumber, NON_NEGATIVE, type Range } from '../runtime/arguments.js';
import { outsideCapture, refuseInCapture, WOULD_FREEZE } from '../runtime/capture.js';
import type { Resources } from '../runtime/owned.js';
import { startAll } from '../runtime/promises.js';
import { fill } from '../tensor/copy.js';
import { BYTES, type DType } from '../tensor/dtype.js';
import { read, upload } from '../tensor/host-transfer.js';
import type { Shape } from '../tensor/shape.js';
import { allocateView, restride, segment, type View } from '../tensor/view.js';
import { badState, FORMAT_VERSION, type StateReader, VERSION_KEY } from '../checkpoint/state-dict.js';
import { type Configuration, SCALES } from './options.js';

// The state keys of AdamCounters in native/math/adam_control.h, in its order. The norm may be anything.
const COUNTS = ['step', 'skipped_steps', 'skips_in_a_row', 'steps_since_rescale', 'published_e5m2'];
const COUNTERS = [...COUNTS, 'grad_norm'];
const WHOLE: Range = { words: 'an integer of at least 0', has: (x) => Number.isSafeInteger(x) && x >= 0 };
// AdamSettings in native/math/adam.h, which starts with lr.
const SETTINGS_LENGTH = 5;
// AdamFlags in native/math/adam_control.h.
const [SKIPPED, VALUES_WRITTEN, VALUES_UNWATCHED] = [0, 1, 2];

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
  readonly groups: View;
  readonly lossScale: View;
  readonly flags: View;
  readonly skipFlag: View;
  readonly #version: View;
  readonly #configuration: Configuration;
  #rates: number[];

  constructor(configuration: Configuration, owner: Resources) {
    const { op, place, groups, parameters, initialScale } = configuration;
    const hold = (shape: Shape, dtype: DType, values: number[]) => {
      const view = allocateView(op, place, shape, dtype);
      owner.add(view.storage);
      upload(op, view, new Float64Array(values), 'float64');
      return view;
    };
    this.#configuration = configuration;
    this.#rates = groups.map(({ lr }) => lr);
    this.counters = hold(
      [COUNTERS.length],
      'float64',
      COUNTERS.map(() => 0),
    );
    this.groups = hold(
      [groups.length, SETTINGS_LENGTH],
      'float64',
      groups.flatMap(({ lr, betas, eps, weightDecay }) => [lr, ...betas, eps, weightDecay]),
    );
    this.lossScale = hold([], parameters.some(({ grad }) => grad.dtype === 'float64') ? 'float64' : 'float32', [
      initialScale,
    ]);
    this.flags = hold([3], 'int32', [0, 0, 0]);
    this.skipFlag = segment(this.flags, SKIPPED, []);
    this.#version = hold([], 'int32', [FORMAT_VERSION]);
    this.#watchValues();
  }

  /** Reading 16-bit values to see whether the user has changed them would add 2 bytes to a step's 30. */
  #watchValues(): void {
    const { parameters } = this.#configuration;
    for (const { grad } of parameters) grad.storage.noteUnannouncedWrites();
    const watcher = (forGood: boolean) => {
      if (forGood) this.stopWatchingValues();
      else this.#raise(VALUES_WRITTEN);
    };
    const mastered = parameters.filter(({ value }) => BYTES[value.dtype] === 2);
    for (const storage of new Set(mastered.map(({ value }) => value.storage))) storage.watchWrites(watcher);
  }

  /** From now on every step, replayed ones too, reads the values. */
  stopWatchingValues(): void {
    outsideCapture(() => {
      this.#raise(VALUES_UNWATCHED);
    });
  }

  #raise(flag: number): void {
    if (!this.flags.storage.released) fill('writing a parameter', segment(this.flags, flag, []), 1);
  }

  rate(group: number): number {
    return this.#rates[group];
  }

  setRate(group: number, lr: unknown): void {
    const op = 'setting lr';
    refuseInCapture(op, WOULD_FREEZE);
    const rate = expectNumber(op, 'lr', lr, NON_NEGATIVE);
    fill(op, segment(this.groups, group * SETTINGS_LENGTH, []), rate);
    this.#rates[group] = rate;
  }

  stats(): Promise<OptimizerStats> {
    const reads = startAll(
      [this.counters, this.lossScale],
      (view) => read('stats', view, 'float64') as Promise<Float64Array>,
    );
    return reads.then(([counters, [lossScale]]) => {
      const [steps, skippedSteps] = counters;
      return {
        steps,
        skippedSteps,
        lossScale,
        gradNorm: this.#configuration.measuresNorm && steps + skippedSteps > 0 ? counters.at(-1) : undefined,
      };
    });
  }

  state(): [string, View][] {
    return [
      [VERSION_KEY, this.#version],
      ...COUNTERS.map((key, i): [string, View] => [key, segment(this.counters, i, [])]),
      ['loss_scale', this.lossScale],
      ['lr', restride(this.groups, [this.#rates.length], [SETTINGS_LENGTH])],
    ];
  }

  /** Checks its part of a state dict, and returns what loads it. */
  prepareLoad(reader: StateReader): () => void {
    const op = 'loadStateDict';
    const take = (key: string, range?: Range, shape: Shape = []) => {
      const values = reader.takeNumbers(key, shape);
      const wrong = values.find((value) => range && !range.has(value));
      if (range && wrong !== undefined) throw badState(`expected '${key}' to be ${range.words}, got ${wrong}`);
      return values;
    };
    const counters = COUNTERS.flatMap((key) => take(key, COUNTS.includes(key) ? WHOLE : undefined));
    const [scale] = take('loss_scale', SCALES);
    const rates = take('lr', NON_NEGATIVE, [this.#rates.length]);
    return () => {
      upload(op, this.counters, new Float64Array(counters), 'float64');
      this.#raise(VALUES_WRITTEN);
      // A fixed scale is a setting, which the caller may also be multiplying by.
      if (this.#configuration.growthInterval > 0) fill(op, this.lossScale, scale);
      for (const [group, rate] of rates.entries()) this.setRate(group, rate);
    };
  }
}
