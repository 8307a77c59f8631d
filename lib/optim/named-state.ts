// An optimizer's state by its parameters' names, with the entries that PyTorch's Adam keeps for each. Positions would
// not do between two programs, since parameters of one shape could swap unseen.
import type { Parameter } from '../autograd/parameter.js';
import { shareAll, type StateDict, StateReader } from '../checkpoint/state-dict.js';
import { expectObject, integersIn } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_WAIT } from '../runtime/capture.js';
import { invalid, show, unexpected } from '../runtime/errors.js';
import { scope } from '../runtime/scope.js';
import { full, tensor, zeros } from '../tensor/create.js';
import { Tensor } from '../tensor/tensor.js';
import type { Engine } from './engine.js';
import { stateKey } from './moments.js';
import { loadState } from './state.js';

export type NamedParameters = ReadonlyMap<string, Parameter>;

const MOMENTS = [
  ['m', 'exp_avg'],
  ['v', 'exp_avg_sq'],
] as const;
const STEPS = integersIn(0, Number.MAX_SAFE_INTEGER);

/** The name of each of the optimizer's parameters. `named` may have others too. */
function namesOf(op: string, { configuration }: Engine, named: NamedParameters): string[] {
  if (!(named instanceof Map)) throw unexpected(op, 'named', 'a Map of parameters, as namedParameters() gives', named);
  const entries = Array.from(named as NamedParameters, ([name, parameter]) => {
    if (typeof name !== 'string') throw unexpected(op, 'each key of named', 'a string', name);
    const label = `named.get(${show(name)})`;
    return [Tensor.viewOf(op, `${label}.value`, expectObject(op, label, parameter).value), name] as const;
  });
  // A tied parameter goes by its first name, as in PyTorch.
  const names = new Map(entries.toReversed());
  return configuration.parameters.map(({ value }, index) => {
    const name = names.get(value);
    if (name !== undefined) return name;
    throw invalid(op, `expected named to have every parameter, got none for parameter ${index}, ${show(value.shape)}`);
  });
}

/** `fullState` gives the state of every parameter, by position. */
export function namedStateOf(engine: Engine, named: NamedParameters, fullState: () => StateDict): StateDict {
  const op = 'namedStateDict';
  refuseInCapture(op, WOULD_WAIT);
  const { parameters, place } = engine.configuration;
  const names = namesOf(op, engine, named);
  return scope(() => {
    const state = fullState();
    const [[steps], satOut] = [state.step, state.frozen_steps].map((counts) => counts.readSync('float64'));
    const entries = parameters.flatMap(({ group }, index): [string, Tensor][] => [
      ...MOMENTS.map(([field, key]): [string, Tensor] => [`${names[index]}.${key}`, state[stateKey(index, field)]]),
      [`${names[index]}.step`, full([], steps - satOut[group], { device: place.name })],
    ]);
    return Object.fromEntries(entries);
  });
}

export function loadNamedState(engine: Engine, named: NamedParameters, state: StateDict): void {
  const op = 'loadNamedStateDict';
  const { control, configuration } = engine;
  const names = namesOf(op, engine, named);
  const reader = new StateReader(state);
  const placement = { dtype: 'float64', device: configuration.place.name } as const;
  scope(() => {
    const positional = shareAll(control.state());
    const firstOfGroup = new Map<number, { name: string; steps: number }>();
    configuration.parameters.forEach(({ value, group }, index) => {
      const name = names[index];
      // PyTorch keeps nothing for a parameter that has never had a gradient.
      const isFresh = control.groups.get(group, 'frozen') && !reader.has(`${name}.step`);
      for (const [field, key] of MOMENTS) {
        positional[stateKey(index, field)] = isFresh
          ? zeros([], placement).expand(value.shape)
          : Tensor.sharing(reader.take(`${name}.${key}`, value.shape));
      }
      const [steps] = isFresh ? [0] : reader.takeNumbers(`${name}.step`, [], 'float', STEPS);
      const first = firstOfGroup.get(group) ?? { name, steps };
      firstOfGroup.set(group, first);
      if (steps === first.steps) return;
      throw invalid(
        op,
        `expected the parameters of a group to have one step count, got ${first.steps} for ${show(first.name)} and ${steps} for ${show(name)}; put them in different groups`,
      );
    });
    reader.expectNothingLeft();
    const counts = configuration.groups.map((_, group) => firstOfGroup.get(group)?.steps ?? 0);
    const most = counts.reduce((a, b) => Math.max(a, b));
    positional.step = full([], most, placement);
    positional.frozen_steps = tensor(
      Float64Array.from(counts, (count) => most - count),
      placement,
    );
    loadState(engine, positional);
  });
}
