import assert from 'node:assert';
import { native } from './addon.js';

const normalized = (name: string) => name.trim().replaceAll('_', '').toLowerCase();

/** The codes of a native enum's members. Names match whatever their case and underscores. */
export function codesOf<const Name extends string>(enumName: string, names: readonly Name[]): Record<Name, number> {
  const members = native.enums[enumName].split(',').map(normalized);
  const codes = names.map((name) => {
    const code = members.indexOf(normalized(name));
    assert(code >= 0, `the addon's ${enumName} has no ${name}; rebuild it with \`npx warpstep build\``);
    return [name, code];
  });
  return Object.fromEntries(codes) as Record<Name, number>;
}
