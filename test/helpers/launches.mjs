// Sees which kernels a piece of work queues. The public API does not show that.
import { mock } from 'node:test';
import { native } from '../../dist/runtime/addon.js';

/** Calls that manage memory or order streams, and launch nothing. */
const BOOKKEEPING = /^(allocate|release|sweep|recordEvent|waitFor|memoryStats)/;

/** The names of the native calls that `action` makes to launch work, in order. */
export function launchesOf(action) {
  const launches = [];
  const names = Object.getOwnPropertyNames(native).filter(
    (name) => typeof native[name] === 'function' && !BOOKKEEPING.test(name),
  );
  const spies = names.map((name) => {
    const original = native[name];
    return mock.method(native, name, (...args) => {
      launches.push(name);
      return original(...args);
    });
  });
  try {
    action();
  } finally {
    for (const spy of spies) spy.mock.restore();
  }
  return launches;
}
