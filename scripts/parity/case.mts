import type { StateDict } from 'warpstep';

/** warpstep's side of one comparison. The Python function for `kind` reads `settings`, and the tensors by name. */
export interface Case {
  name: string;
  kind: string;
  settings: object;
  tensors: StateDict;
}

export const describe = (kind: string, settings: object, tensors: StateDict): Case => ({
  name: `${kind} ${JSON.stringify(settings)}`,
  kind,
  settings,
  tensors,
});

/** The items under names that begin with `prefix` and a dot. An array's are named by position. */
export const prefixed = <T,>(prefix: string, items: Record<string, T> | T[]): Record<string, T> =>
  Object.fromEntries(Object.entries(items).map(([name, item]) => [`${prefix}.${name}`, item]));
