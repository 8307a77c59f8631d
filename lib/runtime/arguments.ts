// Checks of plain arguments. Each returns the value that it passed.
import { types } from 'node:util';
import { invalid, show, unexpected } from './errors.js';
import { OpResults } from './results.js';

const NO_OPTIONS = Object.freeze({});

export function expectObject<T>(op: string, name: string, value: T): T & object {
  if (typeof value !== 'object' || value === null || Array.isArray(value))
    throw unexpected(op, name, 'an object', value);
  return value;
}

/** A tensor, a Map or a promise shows no keys, and would pass for an empty record. */
export function expectRecord<T>(op: string, name: string, value: T): T & object {
  const object = expectObject(op, name, value);
  if (
    (Symbol.dispose in object && !(object instanceof OpResults)) ||
    Symbol.iterator in object ||
    object instanceof Promise
  )
    throw unexpected(op, name, 'a plain object', value);
  return object;
}

/** Refuses an unknown name, which would otherwise be a silent typo. */
export function expectOptions<T extends object>(
  op: string,
  options: T | undefined,
  known: readonly string[],
  name = 'options',
): Partial<T> {
  if (options === undefined) return NO_OPTIONS;
  for (const key in expectRecord(op, name, options)) {
    if (!known.includes(key))
      throw invalid(op, `unknown option ${show(key)} in ${name}; expected one of ${known.join(', ')}`);
  }
  return options;
}

export function expectArray<T>(op: string, name: string, value: readonly T[]): readonly T[] {
  if (!Array.isArray(value)) throw unexpected(op, name, 'an array', value);
  return Array.from<T>(value);
}

export interface Range {
  readonly words: string;
  has(value: number): boolean;
}

export const ANY_NUMBER: Range = { words: 'a number', has: () => true };
export const FINITE: Range = { words: 'a finite number', has: Number.isFinite };
export const NON_NEGATIVE: Range = { words: 'a finite number of at least 0', has: (x) => x >= 0 && x < Infinity };
export const POSITIVE: Range = { words: 'a finite number above 0', has: (x) => x > 0 && x < Infinity };
export const FRACTION: Range = { words: 'a number from 0 to 1', has: (x) => x >= 0 && x <= 1 };
export const INTEGER: Range = { words: 'an integer', has: Number.isSafeInteger };
export const COUNT: Range = { words: 'an integer of at least 1', has: (x) => Number.isSafeInteger(x) && x >= 1 };

export function integersIn(lowest: number, highest: number): Range {
  return {
    words: `an integer from ${lowest} to ${highest}`,
    has: (x) => Number.isInteger(x) && x >= lowest && x <= highest,
  };
}

export function expectNumber(op: string, name: string, value: unknown, range: Range, fallback?: number): number {
  if (value === undefined && fallback !== undefined) return fallback;
  if (typeof value !== 'number' || !range.has(value)) throw unexpected(op, name, range.words, value);
  return value;
}

export function expectBoolean(op: string, name: string, value: unknown, fallback?: boolean): boolean {
  if (value === undefined && fallback !== undefined) return fallback;
  if (typeof value !== 'boolean') throw unexpected(op, name, 'true or false', value);
  return value;
}

export function expectText(op: string, name: string, value: unknown): string {
  if (typeof value !== 'string' || value === '' || value.includes('\0'))
    throw unexpected(op, name, 'a non-empty string without NUL', value);
  return value;
}

export function expectChoice<T extends string>(
  op: string,
  name: string,
  value: unknown,
  choices: readonly T[],
  fallback?: T,
): T {
  if (value === undefined && fallback !== undefined) return fallback;
  if (!choices.includes(value as T)) throw unexpected(op, name, `one of ${choices.map(show).join(', ')}`, value);
  return value as T;
}

/** A function that does not return a promise. */
export type Synchronous<T> = (() => T) &
  ([Extract<T, PromiseLike<unknown>>] extends [never] ? unknown : 0 extends 1 & T ? unknown : never);

const NOT_SYNCHRONOUS =
  'expected fn to be synchronous, got one that returns a promise; return it inside an array or object, and await it outside';

/** Whatever `op` sets up for `fn` would be gone by its first `await`. */
export function callSynchronous<T>(op: string, fn: () => T): T {
  if (typeof fn !== 'function') throw unexpected(op, 'fn', 'a function', fn);
  // Node's own tests are calls into C++, so a cheaper one comes before each.
  if (Symbol.toStringTag in fn && types.isAsyncFunction(fn)) throw invalid(op, NOT_SYNCHRONOUS);
  const result = fn();
  if (typeof result === 'object' && result !== null && 'then' in result && types.isPromise(result)) {
    result.catch(() => undefined);
    throw invalid(op, NOT_SYNCHRONOUS);
  }
  return result;
}
