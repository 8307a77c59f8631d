// A spec is plain JSON that describes a workload, to this folder and to bench/peer/workloads.py alike.
import { adam } from './adam.mjs';
import { batchNorm } from './batch-norm.mjs';
import { copy, upload } from './copy.mjs';
import { example } from './example.mjs';
import { focal } from './focal.mjs';

/**
 * @typedef {import('./adam.mjs').AdamSpec | import('./batch-norm.mjs').BatchNormSpec | import('./copy.mjs').CopySpec
 *   | import('./copy.mjs').UploadSpec | import('./example.mjs').ExampleSpec | import('./focal.mjs').FocalSpec} Spec
 */

/**
 * @typedef {object} Workload
 * @property {() => void} run One call, which leaves no tensor behind.
 * @property {() => Promise<void>} check Makes a call, and throws if its result is wrong.
 * @property {() => Promise<void>} [checkAfterTiming]
 * @property {number} [bytes] The fewest that a call must move, where the memory bus sets its floor.
 * @property {number} [warmUpCalls] Where the host sets the pace: enough calls for V8 to have optimised the code.
 * @property {boolean} [capturable] True unless given.
 * @property {{ dispose(): void }[]} held What it needs until it has been measured.
 */

/** @type {(spec: Spec) => Workload} */
export function createWorkload(spec) {
  switch (spec.op) {
    case 'adam':
      return adam(spec);
    case 'batchNorm':
      return batchNorm(spec);
    case 'copy':
      return copy(spec);
    case 'example':
      return example(spec);
    case 'focal':
      return focal(spec);
    case 'upload':
      return upload(spec);
  }
}

/**
 * A workload of the same kind that takes a CPU no time. Odd extents stay odd.
 * @type {(spec: Spec) => Spec}
 */
export function shrink(spec) {
  const cap = (/** @type {number} */ extent) => (extent > 16 ? 8 + (extent % 8) : extent);
  return spec.op === 'adam'
    ? { ...spec, sizes: spec.sizes.slice(0, 20).map(cap) }
    : { ...spec, shape: spec.shape.map(cap) };
}

/** @type {(spec: Spec, factor: number) => Spec} */
export const enlarge = (spec, factor) =>
  spec.op === 'adam'
    ? { ...spec, sizes: spec.sizes.map((size) => size * factor) }
    : { ...spec, shape: spec.shape.with(0, spec.shape[0] * factor) };
