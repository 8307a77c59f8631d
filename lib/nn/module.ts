import { inspect } from 'node:util';
import type { Parameter } from '../autograd/parameter.js';
import { shareAll, type StateDict } from '../checkpoint/state-dict.js';
import { expectBoolean } from '../runtime/arguments.js';
import { addClaim, openScopes } from '../runtime/scope.js';
import { expectAtMost, strictClass } from '../runtime/strict.js';
import type { Tensor } from '../tensor/tensor.js';
import { descendantsOf, fieldsOf, isParameter, joinKeys, type Member, tensorsOf } from './members.js';
import { type LoadOptions, type LoadReport, loadState, stateOf } from './state.js';
import { SyncBatchNorm } from './sync-batch-norm.js';

/** @internal A layer's private contents, whose keys continue the layer's own. */
export const CONTENTS = Symbol('contents');
/** @internal The arguments that a layer prints between its parentheses. */
export const SETTINGS = Symbol('settings');

/**
 * A layer or a model. It finds layers, parameters and buffers (plain tensors) in its public fields, and in arrays, Maps
 * and plain objects there. Keys and shapes are PyTorch's. A private field (`#mask`) is left out of everything.
 */
export abstract class Module implements Disposable {
  #training = true;
  #visiting = false;

  constructor() {
    expectAtMost(new.target.name, 0, arguments);
    // The tensors in its fields are its own, whichever scope made them.
    const claim = { wanted: () => fieldsOf(this).flatMap(([, member]) => tensorsOf(member)) };
    for (const made of openScopes()) addClaim(made, claim);
  }

  /** Whether batch norm and dropout train. Assigning it calls `train`. */
  get training(): boolean {
    return this.#training;
  }

  set training(on: boolean) {
    this.train(expectBoolean(this.constructor.name, 'training', on));
  }

  /** Puts this module and those in it in training mode, or with `false` in evaluation mode. */
  train(on?: boolean): this {
    const training = expectBoolean('train', 'on', on, true);
    this.#training = training;
    this.#forEachField((member) => {
      if (member instanceof Module) member.train(training);
      else if (member instanceof SyncBatchNorm) member.training = training;
    });
    return this;
  }

  /** `train(false)`. */
  eval(): this {
    return this.train(false);
  }

  /** In PyTorch's order. A tied parameter is listed once. */
  parameters(): Parameter[] {
    return [...this.namedParameters().values()];
  }

  /** By their keys in `stateDict`. A tied parameter is listed under its first. */
  namedParameters(): Map<string, Parameter> {
    const named = new Map<string, Parameter>();
    const grads = new Set<Tensor>();
    const note = (key: string, parameter: unknown) => {
      if (!isParameter(parameter) || grads.has(parameter.grad)) return;
      grads.add(parameter.grad);
      named.set(key, parameter);
    };
    for (const [key, member] of descendantsOf(this)) {
      if (member instanceof SyncBatchNorm) {
        note(joinKeys(key, 'weight'), member.weight);
        note(joinKeys(key, 'bias'), member.bias);
      } else if (!(member instanceof Module)) note(key, member);
    }
    return named;
  }

  /** Views of the parameters, buffers and generators; they are not copies. A tied parameter is under each of its keys. */
  stateDict(): StateDict {
    return shareAll(stateOf('stateDict', this).map(({ key, view }) => [key, view]));
  }

  /** Copies in place, casting as needed, and changes nothing when it throws. In a group, every rank must load the same. */
  loadStateDict(state: StateDict, options?: LoadOptions): LoadReport {
    return loadState(this, state, options);
  }

  /** Frees everything in its public fields, at any depth. */
  dispose(): void {
    this.#forEachField((member) => {
      if ('dispose' in member) member.dispose();
      else for (const tensor of tensorsOf(member)) tensor.dispose();
    });
  }

  /** For methods that subclasses override, and that so recurse through them. A child may hold its parent. */
  #forEachField(action: (member: Member) => void): void {
    if (this.#visiting) return;
    this.#visiting = true;
    try {
      for (const [, member] of fieldsOf(this)) action(member);
    } finally {
      this.#visiting = false;
    }
  }

  [Symbol.dispose](): void {
    this.dispose();
  }

  /** The layers, one on each line, and the number of parameters. */
  toString(): string {
    const count = this.parameters().reduce((total, { value }) => total + value.size, 0);
    return `${outline(this, []).join('\n')}, ${count.toLocaleString('en-US')} parameter${count === 1 ? '' : 's'}`;
  }

  /** @internal */
  [inspect.custom](depth: number | null): string {
    if (!(#training in this)) return 'an object that only looks like a Module';
    return depth !== null && depth <= 0 ? `[${this.constructor.name}]` : this.toString();
  }

  /** @internal */
  [CONTENTS](): unknown {
    return undefined;
  }

  /** @internal */
  [SETTINGS](): unknown[] {
    return [];
  }
}

strictClass(Module);

function outline(module: Module, ancestors: readonly Module[]): string[] {
  const lineage = [...ancestors, module];
  const children = fieldsOf(module).flatMap(([key, member]) => {
    if (!(member instanceof Module) || lineage.includes(member)) return [];
    const [first, ...rest] = outline(member, lineage);
    return [`${key}: ${first}`, ...rest];
  });
  const settings = module[SETTINGS]()
    .map((setting) => inspect(setting, { breakLength: Infinity }))
    .filter((setting) => setting !== '{}');
  const head = `${module.constructor.name}(${settings.join(', ')}`;
  return children.length === 0 ? [`${head})`] : [head, ...children.map((line) => `  ${line}`), ')'];
}
