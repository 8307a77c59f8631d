// A whole run in one file: the state of each part under its name, and plain values in the metadata.
import { expectObject, expectRecord } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_WAIT } from '../runtime/capture.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
import { scope } from '../runtime/scope.js';
import { strict } from '../runtime/strict.js';
import { type Checkpoint, load } from './load.js';
import { save } from './save.js';
import type { StateDict } from './state-dict.js';

/** A module, an optimizer, a generator, or anything of your own with these two methods. */
export interface Stateful {
  stateDict(): StateDict;
  loadStateDict(state: StateDict): unknown;
}

export type PlainValue = number | string | boolean;
type Contents = Pick<Checkpoint, 'tensors' | 'metadata'>;

const STATEFUL = 'something with stateDict and loadStateDict';

const isPlain = (value: unknown): value is PlainValue => ['number', 'string', 'boolean'].includes(typeof value);

function expectStateful(op: string, name: string, part: unknown, expected: string): Stateful {
  // With a dot, one part's keys could pass for another's.
  if (name.includes('.')) throw unexpected(op, 'the name of each part', 'without a dot', name);
  const { stateDict, loadStateDict } = Object(part) as Record<string, unknown>;
  if (typeof stateDict !== 'function' || typeof loadStateDict !== 'function')
    throw unexpected(op, `parts.${name}`, expected, part);
  return part as Stateful;
}

/** JSON, except that it keeps NaN and the infinities. */
const encode = (value: PlainValue) => (typeof value === 'number' ? String(value) : JSON.stringify(value));

function decode(text: string): PlainValue {
  if (String(Number(text)) === text) return Number(text);
  try {
    const value: unknown = JSON.parse(text);
    return isPlain(value) ? value : text;
  } catch {
    // Other programs write bare text.
    return text;
  }
}

/** Saves a run to one file, as `save` does: `saveState(path, { model, optimizer, generator, step })`. */
export const saveState = strict(function saveState(
  path: string,
  parts: Record<string, Stateful | PlainValue>,
): Promise<void> {
  const op = 'saveState';
  refuseInCapture(op, WOULD_WAIT);
  const entries = Object.entries(expectRecord(op, 'parts', parts));
  const metadata = Object.fromEntries(entries.flatMap(([name, part]) => (isPlain(part) ? [[name, encode(part)]] : [])));
  const [saving] = scope(() => {
    const tensors = entries.flatMap(([name, part]) => {
      if (isPlain(part)) return [];
      const state = expectStateful(op, name, part, `a number, string or boolean, or ${STATEFUL}`).stateDict();
      return Object.entries(expectRecord(op, `the state of ${name}`, state)).map(
        ([key, tensor]) => [`${name}.${key}`, tensor] as const,
      );
    });
    return [save(path, Object.fromEntries(tensors), { metadata })];
  });
  return saving;
});

function restore(op: string, { tensors, metadata }: Contents, parts: [string, Stateful][]): Record<string, PlainValue> {
  const saved = Object.entries(expectRecord(op, 'source.tensors', tensors));
  const values = Object.entries(expectRecord(op, 'source.metadata', metadata)).map(([name, text]) => {
    if (typeof text !== 'string') throw unexpected(op, `source.metadata[${show(name)}]`, 'a string', text);
    return [name, decode(text)] as const;
  });
  const states = parts.map(([name, part]) => {
    const own = saved.filter(([key]) => key.startsWith(`${name}.`));
    if (own.length === 0 && scope(() => Object.keys(part.stateDict()).length) > 0) {
      const names = new Set(saved.map(([key]) => key.split('.')[0]));
      throw invalid(op, `expected the checkpoint to have the part ${show(name)}, got ${show([...names])}`);
    }
    return Object.fromEntries(own.map(([key, tensor]) => [key.slice(name.length + 1), tensor]));
  });
  parts.forEach(([, part], index) => part.loadStateDict(states[index]));
  return Object.fromEntries(values);
}

/**
 * Loads each of `parts`, in order, from a file of `saveState` or from what `load` gave, and resolves to the plain values
 * that were saved. The file may have other parts too.
 */
export const loadState = strict(function loadState(
  source: string | Contents,
  parts: Record<string, Stateful>,
): Promise<Record<string, PlainValue>> {
  const op = 'loadState';
  refuseInCapture(op, WOULD_WAIT);
  const checked = Object.entries(expectRecord(op, 'parts', parts)).map(([name, part]): [string, Stateful] => [
    name,
    expectStateful(op, name, part, STATEFUL),
  ]);
  const run = async () => {
    if (typeof source !== 'string') return restore(op, expectObject(op, 'source', source), checked);
    // On the host, so that the device never holds the run twice.
    using checkpoint = await load(source, { device: 'cpu' });
    return restore(op, checkpoint, checked);
  };
  return run();
});
