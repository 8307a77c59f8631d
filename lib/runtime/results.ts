import { expectAtMost } from './strict.js';

/** An op's several results. Disposing it disposes the tensors that the op made, but not those it was given as `out`. */
export class OpResults implements Disposable {
  readonly #borrowed: readonly unknown[] | undefined;

  /** @internal */
  constructor(borrowed: readonly unknown[] | undefined) {
    this.#borrowed = borrowed;
  }

  dispose(): void {
    expectAtMost('dispose', 0, arguments);
    for (const result of Object.values(this) as Partial<Disposable>[])
      if (!this.#borrowed?.includes(result)) result[Symbol.dispose]?.();
  }

  [Symbol.dispose](): void {
    this.dispose();
  }
}

/** @internal */
export function results<T extends object>(fields: T, borrowed?: readonly unknown[]): T & OpResults {
  return Object.assign(new OpResults(borrowed), fields);
}
