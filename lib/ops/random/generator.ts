import { copyState, shareAll, type StateDict, StateReader } from '../../checkpoint/state-dict.js';
import { expectNumber, expectOptions, INTEGER } from '../../runtime/arguments.js';
import { outsideCapture } from '../../runtime/capture.js';
import { type Device, type Place, placeOf } from '../../runtime/device.js';
import { disposed, unexpected } from '../../runtime/errors.js';
import { expectAtMost, strictClass } from '../../runtime/strict.js';
import { expectWritable, fill } from '../../tensor/copy.js';
import { allocateView, segment, type View } from '../../tensor/view.js';

export interface GeneratorOptions {
  /** Where it lives, and so where it can draw. */
  device?: Device;
  /**
   * Generators of one seed and different subsequences draw unrelated numbers. It is no part of the state dict, so ranks
   * that each pass their rank can all resume from one file.
   * @defaultValue 0
   */
  subsequence?: number;
}

/** What an op draws from. */
export interface Source {
  state: View;
  subsequence: bigint;
}

/** The int64 fields of the addon's DrawKey. */
const STATE_KEYS = ['seed', 'position'];

/**
 * A seed and a position, from which `rand`, `randn` and `dropout` draw. Both live on the device, so each replay of a
 * graph draws new numbers, and a resumed run draws the same ones.
 */
export class RandomGenerator implements Disposable {
  #state: View | undefined;
  readonly #place: Place;
  readonly #subsequence: bigint;

  constructor(seed: number, options?: GeneratorOptions);
  constructor(...args: [seed: number, options?: GeneratorOptions]) {
    const op = 'RandomGenerator';
    expectAtMost(op, 2, args);
    const seed = expectNumber(op, 'seed', args[0], INTEGER);
    const chosen = expectOptions(op, args[1], ['device', 'subsequence']);
    this.#subsequence = BigInt.asUintN(64, BigInt(expectNumber(op, 'subsequence', chosen.subsequence, INTEGER, 0)));
    this.#place = placeOf(op, chosen.device);
    // Captured, the fills would put it back to its start on every replay.
    outsideCapture(() => {
      const state = (this.#state = allocateView(op, this.#place, [STATE_KEYS.length], 'int64'));
      fill(op, segment(state, 0, []), seed);
      fill(op, segment(state, 1, []), 0);
    });
  }

  /** @internal For a draw by `op`, which will move the generator on. */
  static sourceOf(op: string, generator: unknown): Source {
    if (typeof generator !== 'object' || generator === null || !(#state in generator))
      throw unexpected(op, 'generator', 'a RandomGenerator', generator);
    if (!generator.#state) throw disposed(op, 'generator');
    expectWritable(op, 'generator', generator.#state);
    return { state: generator.#state, subsequence: generator.#subsequence };
  }

  #fields(op: string): [string, View][] {
    const state = this.#state;
    if (!state) throw disposed(op, 'the generator');
    return STATE_KEYS.map((key, index) => [key, segment(state, index, [])]);
  }

  get device(): Device {
    return this.#place.name;
  }

  /** Views of its live `seed` and `position`, the number of draws so far. */
  stateDict(): StateDict {
    return shareAll(this.#fields('stateDict'));
  }

  /** Copies in place, so graphs that draw from it stay valid. The state may be of any device. */
  loadStateDict(state: StateDict): void {
    const op = 'loadStateDict';
    const fields = this.#fields(op);
    const reader = new StateReader(state);
    const copies = fields.map(([key, field]) => [field, reader.take(key, [], 'integer')] as const);
    reader.expectNothingLeft();
    copyState(op, copies);
  }

  dispose(): void {
    this.#state?.storage.dispose();
    this.#state = undefined;
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

strictClass(RandomGenerator, {
  internal: ['sourceOf'],
  sealed: Object.fromEntries(STATE_KEYS.map((key) => [key, 'use loadStateDict'])),
});
