// Keeps the public API from ignoring an argument or an assignment.
import { invalid, show } from './errors.js';

type AnyFunction = (...args: never[]) => unknown;

/** Refuses anything but `undefined` after the first `most` arguments. */
export function expectAtMost(op: string, most: number, args: ArrayLike<unknown>): void {
  for (let index = most; index < args.length; index++) {
    if (args[index] === undefined) continue;
    const limit = most === 0 ? 'no arguments' : `at most ${most} argument${most > 1 ? 's' : ''}`;
    throw invalid(op, `expected ${limit}, got ${show(args[index])} as argument ${index + 1}`);
  }
}

/** `fn`, refusing more arguments than it declares. A parameter with a default value would not be counted. */
export function strict<Fn extends AnyFunction>(fn: Fn, op = fn.name): Fn {
  const most = fn.length;
  function checked(this: unknown, ...args: never[]): unknown {
    if (args.length > most) expectAtMost(op, most, args);
    return fn.apply(this, args);
  }
  return Object.defineProperties(checked, { name: { value: fn.name }, length: { value: most } }) as Fn;
}

/** A setter that throws. Sloppy code is not told when it assigns to a frozen object or a bare getter. */
export function refusingSetter(owner: string, key: string, advice = ''): () => never {
  return () => {
    throw invalid(owner, `${key} cannot be assigned${advice}`);
  };
}

/** Turns fields of `object` into properties that throw when they are assigned. */
export function makeReadOnly<T extends object>(owner: string, object: T, keys: readonly (keyof T & string)[]): T {
  for (const key of keys) {
    const value = object[key];
    Object.defineProperty(object, key, { enumerable: true, get: () => value, set: refusingSetter(owner, key) });
  }
  return object;
}

interface ClassOptions {
  /** Members that users cannot see, which are left as fast as they are. */
  internal?: readonly string[];
  /** Assigning an unknown property throws, with advice if there is any for its name. Users' subclasses stay open. */
  sealed?: Readonly<Record<string, string>>;
}

const sealedPrototypes = new WeakMap<object, (key: string) => never>();

/** Ends a sealed class's prototype chain, where only the assignments that found no property arrive. */
const unknownProperties = new Proxy(
  {},
  {
    set(target, key, value, receiver: object) {
      if (typeof key === 'string') sealedPrototypes.get(Object.getPrototypeOf(receiver) as object)?.(key);
      return Reflect.set(target, key, value, receiver);
    },
  },
);

/** Makes a class's methods `strict`, and its getters throw when they are assigned. */
export function strictClass(Class: { name: string; prototype: object }, { internal, sealed }: ClassOptions = {}): void {
  const { name, prototype } = Class;
  for (const owner of [Class, prototype]) {
    for (const [key, member] of Object.entries(Object.getOwnPropertyDescriptors(owner))) {
      if (key === 'constructor' || internal?.includes(key)) continue;
      if (typeof member.value === 'function')
        Object.defineProperty(owner, key, { value: strict(member.value as AnyFunction) });
      else if (member.get && !member.set) Object.defineProperty(owner, key, { set: refusingSetter(name, key) });
    }
  }
  if (!sealed) return;
  sealedPrototypes.set(prototype, (key) => {
    throw invalid(
      name,
      `there is no property ${show(key)} to assign${Object.hasOwn(sealed, key) ? `; ${sealed[key]}` : ''}`,
    );
  });
  let root = prototype;
  for (let next; (next = Object.getPrototypeOf(root) as object) !== Object.prototype; root = next) {
    if (next === unknownProperties) return;
  }
  Object.setPrototypeOf(root, unknownProperties);
}
