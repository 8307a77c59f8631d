// A module's state dict, and loading one.
import { copyState, type StateDict, StateReader, VERSION_KEY } from '../checkpoint/state-dict.js';
import { RandomGenerator } from '../ops/random/index.js';
import { expectBoolean, expectOptions } from '../runtime/arguments.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
import { scope } from '../runtime/scope.js';
import { FLOATS, INTEGERS } from '../tensor/dtype.js';
import { refuseInGradients } from '../tensor/recording.js';
import { sameShape } from '../tensor/shape.js';
import { Tensor } from '../tensor/tensor.js';
import type { View } from '../tensor/view.js';
import { descendantsOf, isParameter, joinKeys } from './members.js';
import { Module } from './module.js';

export interface LoadOptions {
  /**
   * Whether a missing or unexpected key is an error.
   * @defaultValue true
   */
  strict?: boolean;
}

export interface LoadReport {
  /** The module's keys that the state lacks. */
  missing: string[];
  /** The state's keys that the module lacks. */
  unexpected: string[];
}

interface Entry {
  key: string;
  view: View;
  /** PyTorch's files may lack it. */
  optional: boolean;
}

export function stateOf(op: string, module: Module): Entry[] {
  const entries = new Map<string, Entry>();
  const add = (key: string, tensor: Tensor, optional = false) => {
    if (entries.has(key)) throw invalid(op, `expected each key to name one tensor, got two for ${show(key)}`);
    entries.set(key, { key, view: Tensor.viewOf(op, key, tensor), optional });
  };
  scope(() => {
    for (const [key, member] of descendantsOf(module)) {
      if (member instanceof Module) continue;
      if (member instanceof Tensor) add(key, member);
      else if (isParameter(member)) add(key, member.value);
      else {
        for (const [name, tensor] of Object.entries(member.stateDict()))
          if (name !== VERSION_KEY)
            add(joinKeys(key, name), tensor, member instanceof RandomGenerator || name === 'num_batches_tracked');
      }
    }
  });
  return [...entries.values()];
}

function expectSource(op: string, { key, view }: Entry, given: unknown): View {
  const name = `state[${show(key)}]`;
  const source = Tensor.viewOf(op, name, given);
  if (!sameShape(source.shape, view.shape))
    throw unexpected(op, `the shape of ${name}`, show(view.shape), source.shape);
  const dtypes = [FLOATS, INTEGERS].find((kind) => kind.includes(view.dtype)) ?? [view.dtype];
  if (!dtypes.includes(source.dtype)) throw unexpected(op, `the dtype of ${name}`, dtypes.join(' or '), source.dtype);
  return source;
}

export function loadState(module: Module, state: StateDict, options: LoadOptions | undefined): LoadReport {
  const op = 'loadStateDict';
  const chosen = expectOptions(op, options, ['strict']);
  refuseInGradients(op, 'the forward pass may have read the old values');
  const reader = new StateReader(state);
  const entries = stateOf(op, module);
  const given = entries.filter(({ key }) => reader.has(key));
  // Files often hold a tied parameter under only one of its keys.
  const covered = new Set(given.map(({ view }) => view));
  const keys = new Set(entries.map(({ key }) => key));
  const report = {
    missing: entries.filter(({ view, optional }) => !optional && !covered.has(view)).map(({ key }) => key),
    unexpected: Object.keys(state).filter((key) => !keys.has(key)),
  };
  if (expectBoolean(op, 'strict', chosen.strict, true)) {
    const problems = Object.entries(report).filter(([, names]) => names.length > 0);
    if (problems.length > 0) {
      const got = problems.map(([kind, names]) => `${kind} keys ${show(names)}`).join(' and ');
      throw invalid(op, `expected state to have the module's keys, got ${got}; strict: false loads the rest`);
    }
  }
  copyState(
    op,
    given.map((entry) => [entry.view, expectSource(op, entry, state[entry.key])]),
  );
  return report;
}
