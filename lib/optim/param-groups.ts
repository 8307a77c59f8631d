// What users see as `optimizer.paramGroups`.
import { inspect } from 'node:util';
import { refusingSetter, strictClass } from '../runtime/strict.js';
import { GROUP_SETTINGS, type Setting } from './settings.js';

interface SettingStore {
  get(group: number, name: Setting): unknown;
  set(op: string, group: number, name: Setting, value: unknown): void;
}

/** The settings of one parameter group. Assign them at any time, also between replays of a graph. */
export class ParamGroup {
  declare lr: number;
  declare betas: readonly [number, number];
  declare eps: number;
  declare weightDecay: number;
  /** While true, the group keeps its values, moments and step count, and is left out of the norm and overflow check. */
  declare frozen: boolean;

  /** @internal */
  constructor(store: SettingStore, group: number) {
    for (const name of GROUP_SETTINGS) {
      const op = `setting ${name}`;
      const get = () => store.get(group, name);
      const set = (value: unknown) => {
        store.set(op, group, name, value);
      };
      const read = name === 'betas' ? () => livePair(get as () => number[], set) : get;
      Object.defineProperty(this, name, { enumerable: true, get: read, set });
    }
  }

  /** @internal */
  [inspect.custom](): object {
    const { lr, betas, eps, weightDecay, frozen } = this;
    return { lr, betas, eps, weightDecay, frozen };
  }
}

strictClass(ParamGroup, {
  sealed: {
    weight_decay: 'it is called weightDecay',
    parameters: 'an optimizer keeps the parameters that it was made with',
  },
});

/** A copy of a pair of numbers, in which assigning an element also assigns the setting. */
function livePair(get: () => readonly number[], set: (pair: number[]) => void): number[] {
  const copy = [...get()];
  const pair = Object.defineProperty([], inspect.custom, { value: () => copy });
  for (const index of copy.keys()) {
    Object.defineProperty(pair, index, {
      enumerable: true,
      get: () => copy[index],
      set(value: number) {
        set(get().with(index, value));
        copy[index] = value;
      },
    });
  }
  return pair;
}

export function createParamGroups(op: string, count: number, store: SettingStore): readonly ParamGroup[] {
  const groups = Object.freeze(Array.from({ length: count }, (_, group) => new ParamGroup(store, group)));
  return new Proxy(groups, {
    set: (_, key) => refusingSetter(op, `paramGroups[${String(key)}]`, "; assign a group's settings one by one")(),
  });
}
