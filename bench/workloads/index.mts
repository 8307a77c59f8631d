// A spec is plain JSON that describes a workload, to this folder and to bench/peer/workloads.py alike.
import { adam, type AdamSpec } from './adam.mjs';
import { batchNorm, type BatchNormSpec } from './batch-norm.mjs';
import { copy, type CopySpec, upload, type UploadSpec } from './copy.mjs';
import { example, type ExampleSpec } from './example.mjs';
import { focal, type FocalSpec } from './focal.mjs';

export type Spec = AdamSpec | BatchNormSpec | CopySpec | UploadSpec | ExampleSpec | FocalSpec;

export interface Workload {
  /** One call, which leaves no tensor behind. */
  run: () => void;
  /** Makes a call, and throws if its result is wrong. */
  check: () => Promise<void>;
  checkAfterTiming?: () => Promise<void>;
  /** The fewest that a call must move, where the memory bus sets its floor. */
  bytes?: number;
  /** Where the host sets the pace: enough calls for V8 to have optimised the code. */
  warmUpCalls?: number;
  /** True unless given. */
  capturable?: boolean;
  /** Its inputs and state, which are disposed after it has been measured. */
  held: { dispose(): void }[];
}

export function createWorkload(spec: Spec): Workload {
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

/** A workload of the same kind that takes a CPU no time. Odd extents stay odd. */
export function shrink(spec: Spec): Spec {
  const cap = (extent: number) => (extent > 16 ? 8 + (extent % 8) : extent);
  return spec.op === 'adam'
    ? { ...spec, sizes: spec.sizes.slice(0, 20).map(cap) }
    : { ...spec, shape: spec.shape.map(cap) };
}

export const enlarge = (spec: Spec, factor: number): Spec =>
  spec.op === 'adam'
    ? { ...spec, sizes: spec.sizes.map((size) => size * factor) }
    : { ...spec, shape: spec.shape.with(0, spec.shape[0] * factor) };
