// Shows which functions of the addon a piece of code calls.
import { createRequire } from 'node:module';

const { native } = createRequire(import.meta.url)('../../dist/runtime/addon.js');

const BOOKKEEPING = ['allocate', 'release'];

/** The names of the calls that the synchronous `action` makes, in order, leaving out allocation. */
export function nativeCallsOf(action) {
  const calls = [];
  const originals = Object.entries(native).filter(
    ([name, value]) => typeof value === 'function' && !BOOKKEEPING.includes(name),
  );
  for (const [name, original] of originals) {
    native[name] = (...args) => {
      calls.push(name);
      return original(...args);
    };
  }
  try {
    action();
  } finally {
    Object.assign(native, Object.fromEntries(originals));
  }
  return calls;
}
