import { callSynchronous, type Synchronous } from './arguments.js';
import type { Resource } from './owned.js';
import { strict } from './strict.js';

let innermost: Resource[] | undefined;
const enclosing: (Resource[] | undefined)[] = [];

/** Someone who needs tensors for longer than the scope that made them. */
export interface Claim {
  /** Asked when a scope ends. */
  wanted(): Iterable<Resource>;
  /** Given each of those that the scope would have disposed. */
  adopt?(resource: Resource): void;
}

const claims = new WeakMap<Resource[], Set<Claim>>();

/** What each open scope has made so far, outermost first. */
export function openScopes(): Resource[][] {
  return [...enclosing, innermost].filter((made) => made !== undefined);
}

export function addClaim(made: Resource[], claim: Claim): void {
  claims.set(made, (claims.get(made) ?? new Set<Claim>()).add(claim));
}

function claimantsIn(made: Resource[]): Map<Resource, Claim> | undefined {
  const added = claims.get(made);
  return added && new Map([...added].flatMap((claim) => Array.from(claim.wanted(), (wanted) => [wanted, claim])));
}

const MANY = 4096;

/** A long loop inside one scope would otherwise pile up the tensors that it has disposed. */
function dropDisposed(made: Resource[]): void {
  const live = made.filter((resource) => !resource.isDisposed);
  // Waiting until half are gone keeps the cost for each tensor constant.
  if (live.length > made.length / 2) return;
  made.length = 0;
  for (const resource of live) made.push(resource);
}

/** Hands a new tensor to the innermost scope, if there is one. */
export function track(resource: Resource): void {
  const count = innermost?.push(resource) ?? 0;
  if (count >= MANY && (count & (count - 1)) === 0) dropDisposed(innermost as Resource[]);
}

/** Runs `fn` with the tensors that it makes going to `made`, or to no scope at all. */
export function collecting<T>(made: Resource[] | undefined, fn: () => T): T {
  enclosing.push(innermost);
  innermost = made;
  try {
    return fn();
  } finally {
    innermost = enclosing.pop();
  }
}

function gatherReachable(result: unknown, candidates: readonly Resource[]): Set<unknown> {
  const reached = new Set<unknown>([result]);
  const leaves = new Set<unknown>(candidates);
  for (const value of reached) {
    if (typeof value !== 'object' || value === null || leaves.has(value) || ArrayBuffer.isView(value)) continue;
    const children: Iterable<unknown> =
      value instanceof Map || value instanceof Set ? value.values() : Object.values(value);
    for (const child of children) if (typeof child === 'object') reached.add(child);
  }
  return reached;
}

function close(made: Resource[], result: unknown): void {
  // Most scopes return nothing or one tensor, and need no search.
  const isNested = typeof result === 'object' && !made.includes(result as Resource);
  let reachable: Set<unknown> | undefined;
  try {
    if (isNested) reachable = gatherReachable(result, made);
  } finally {
    // The search may have met a getter that throws.
    const claimants = claimantsIn(made);
    for (const resource of made) {
      if (resource === result || reachable?.has(resource)) track(resource);
      else if (claimants?.has(resource)) claimants.get(resource)?.adopt?.(resource);
      else resource.dispose();
    }
  }
}

/** `scope` for the library's own functions, which need no checks. */
export function scoped<T>(fn: () => T): T {
  const made: Resource[] = [];
  let result: T | undefined;
  try {
    return (result = collecting(made, fn));
  } finally {
    if (made.length > 0) close(made, result);
  }
}

/** Runs `fn` and disposes the tensors it made, except those it returns (alone or nested in arrays and objects). */
export const scope = strict(function scope<T>(fn: Synchronous<T>): T {
  return scoped(() => callSynchronous('scope', fn));
});
