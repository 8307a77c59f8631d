// Finds what a module holds, and names it as PyTorch does.
import type { Parameter } from '../autograd/parameter.js';
import { RandomGenerator } from '../ops/random/index.js';
import { Tensor } from '../tensor/tensor.js';
import { CONTENTS, Module } from './module.js';
import { SyncBatchNorm } from './sync-batch-norm.js';

export type Member = Module | Parameter | Tensor | SyncBatchNorm | RandomGenerator;

export function joinKeys(prefix: string, key: string): string {
  return prefix && key ? `${prefix}.${key}` : prefix + key;
}

export function isParameter(value: unknown): value is Parameter {
  const candidate = value as Partial<Parameter> | null | undefined;
  return candidate?.value instanceof Tensor && candidate.grad instanceof Tensor;
}

export function tensorsOf(member: Member): Tensor[] {
  if (member instanceof Tensor) return [member];
  return isParameter(member) ? [member.value, member.grad] : [];
}

function isMember(value: object): value is Member {
  return [Module, Tensor, SyncBatchNorm, RandomGenerator].some((kind) => value instanceof kind) || isParameter(value);
}

function entriesOf(container: object): Iterable<[unknown, unknown]> {
  if (Array.isArray(container) || container instanceof Map) return container.entries();
  if (container instanceof Set) return [...container].entries();
  const prototype: unknown = Object.getPrototypeOf(container);
  return prototype === Object.prototype || prototype === null ? Object.entries(container) : [];
}

/** The members in a module's public fields, and in arrays, Maps, Sets and plain objects there. */
export function fieldsOf(module: Module): [string, Member][] {
  const found: [string, Member][] = [];
  const ancestors: object[] = [];
  const visit = (key: string, value: unknown) => {
    if (typeof value !== 'object' || value === null || ancestors.includes(value)) return;
    if (isMember(value)) {
      found.push([key, value]);
      return;
    }
    ancestors.push(value);
    for (const [name, item] of entriesOf(value)) if (typeof item === 'object') visit(joinKeys(key, String(name)), item);
    ancestors.pop();
  };
  visit('', module[CONTENTS]());
  for (const [key, value] of Object.entries(module)) visit(key, value);
  return found;
}

const isLayer = (member: Member) => member instanceof Module || member instanceof SyncBatchNorm;

/**
 * Every member at any depth, under each key that leads to it. As in PyTorch, a module's own tensors come before its
 * layers. A field that points back to an ancestor is skipped.
 */
export function descendantsOf(root: Module): [string, Member][] {
  const found: [string, Member][] = [];
  const ancestors: Member[] = [];
  const visit = (prefix: string, module: Module) => {
    ancestors.push(module);
    const fields = fieldsOf(module).sort(([, a], [, b]) => Number(isLayer(a)) - Number(isLayer(b)));
    for (const [name, member] of fields) {
      if (ancestors.includes(member)) continue;
      const key = joinKeys(prefix, name);
      found.push([key, member]);
      if (member instanceof Module) visit(key, member);
    }
    ancestors.pop();
  };
  visit('', root);
  return found;
}
