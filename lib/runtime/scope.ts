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
  if (candidates.includes(result as Resource)) return reached;
  const leaves = new Set<unknown>(candidates);
  for (const value of reached) {
    if (typeof value !== 'object' || value === null || leaves.has(value) || ArrayBuffer.isView(value)) continue;
    const children: Iterable<unknown> =
      value instanceof Map || value instanceof Set ? value.values() : Object.values(value);
    for (const child of children) if (typeof child === 'object') reached.add(child);
  }
  return reached;
}

/** Runs `fn` and disposes the tensors it made, except those it returns (alone or nested in arrays and objects). */
export const scope = strict(function scope<T>(fn: Synchronous<T>): T {
  const made: Resource[] = [];
  let kept: Set<unknown> | undefined;
  try {
    const result = collecting(made, () => callSynchronous('scope', fn));
    if (typeof result === 'object') kept = gatherReachable(result, made);
    return result;
  } finally {
    const claimants = claimantsIn(made);
    for (const resource of made) {
      if (kept?.has(resource)) track(resource);
      else if (claimants?.has(resource)) claimants.get(resource)?.adopt?.(resource);
      else resource.dispose();
    }
  }
});
