// Frees what a program has forgotten. Finalizers wait for the event loop, which a synchronous loop never reaches, so
// when one turn of it has made too much, the garbage collector is run on the spot.
import { setImmediate } from 'node:timers';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import type { Handle } from '../../binding.js';
import { native } from './addon.js';

export interface Owner {
  readonly id: Handle;
  readonly weight: number;
  /** Its index in `young`, or WATCHED. */
  position: number;
}

const WATCHED = -1;
/** A weak reference costs as much as an allocation, so an owner gets one only if it is not disposed soon. */
const young: Owner[] = [];
const budgets: Budget[] = [];
let turnIsOpen = false;

/** How much of something one turn of the event loop may make, and not free, before garbage is collected. */
export class Budget {
  #spent = 0;
  #allowance: number;

  constructor(
    /** The least that may be spent between two collections. */
    private readonly step: number,
    /** How much is in use, and how much could be. */
    private readonly measure: () => number,
    readonly capacity = Infinity,
  ) {
    this.#allowance = step;
    budgets.push(this);
  }

  spend(amount: number): void {
    this.#spent += amount;
    if (this.#spent <= this.#allowance) return;
    Budget.collect();
    // What survives doubles the allowance for good, so a program that frees its tensors soon stops paying. Garbage gets
    // no more than half the room that is left, since libraries allocate without asking for a collection.
    const room = this.capacity - this.measure();
    this.#allowance = this.#spent + Math.max(this.step, Math.min(this.#spent, room / 2));
  }

  refund(amount: number): void {
    this.#spent -= amount;
  }

  /** Releases everything that is unreachable. */
  static collect(): void {
    watchYoung();
    const before = budgets.map((budget) => budget.measure());
    runGarbageCollector();
    releaseCollected();
    budgets.forEach((budget, index) => {
      budget.#spent = Math.max(0, budget.#spent - before[index] + budget.measure());
    });
  }

  static endTurn(this: void): void {
    turnIsOpen = false;
    watchYoung();
    for (const budget of budgets) budget.#spent = 0;
  }
}

let heldWeight = 0;
const handles = new Budget(1 << 14, () => heldWeight);

function releaseCollected(): void {
  heldWeight -= native.releaseCollected();
}

/** Hears of V8's own collections through an object that each of them takes. */
let isListening = false;
const collections = new FinalizationRegistry(() => {
  releaseCollected();
  collections.register({}, undefined);
});

function watchYoung(): void {
  for (const owner of young.splice(0)) {
    owner.position = WATCHED;
    native.watchOwner(owner.id, owner, owner.weight);
  }
  if (!isListening) collections.register({}, undefined);
  isListening = true;
}

let gc: (() => void) | undefined;

/** Node offers the collector only to contexts that are made while a flag is set. */
function runGarbageCollector(): void {
  const find = () => runInNewContext('globalThis.gc') as typeof gc;
  gc ??= find();
  // The flag belongs to the process, so another thread that is doing the same may clear it too early.
  for (let attempt = 0; !gc && attempt < 5; attempt++) {
    setFlagsFromString('--expose-gc');
    gc = find();
    setFlagsFromString('--no-expose-gc');
  }
  gc?.();
}

/** Has the owner's handle released once the owner is unreachable. */
export function adopt(owner: Owner): void {
  owner.position = young.push(owner) - 1;
  if (!turnIsOpen) {
    turnIsOpen = true;
    setImmediate(Budget.endTurn).unref();
  }
  heldWeight += owner.weight;
  handles.spend(owner.weight);
}

export function release(owner: Owner): void {
  if (owner.position !== WATCHED) {
    const last = young[young.length - 1];
    young[(last.position = owner.position)] = last;
    young.pop();
  }
  heldWeight -= owner.weight;
  handles.refund(owner.weight);
  native.release(owner.id);
}
