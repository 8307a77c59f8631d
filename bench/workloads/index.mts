// A spec is plain JSON that describes a workload, to this folder and to bench/peer/workloads.py alike.
import { adam, type AdamSpec } from './adam.mjs';
import { batchNorm, type BatchNormSpec } from './batch-norm.mjs';
import { call, type CallSpec } from './call.mjs';
import { copy, type CopySpec, upload, type UploadSpec } from './copy.mjs';
import { shrinkExtent } from './data.mjs';
import { example, type ExampleSpec } from './example.mjs';
import { focal, type FocalSpec } from './focal.mjs';

export type Spec = AdamSpec | BatchNormSpec | CallSpec | CopySpec | UploadSpec | ExampleSpec | FocalSpec;

/** A whole training step, which bench/step.mts measures. `shape` is that of the images. */
export interface StepSpec {
  op: 'step';
  model: 'resnet' | 'retinanet';
  depth: 18 | 50;
  shape: number[];
  classes: number;
  /** Narrows warpstep's layers, for a smoke run. */
  width?: number;
}

export interface Workload {
  /** One call, which leaves no tensor behind. */
  run: () => void;
  /** Makes a call, and throws if its result is wrong. */
  check?: () => Promise<void>;
  checkAfterTiming?: () => Promise<void>;
  /** The fewest that a call must move, where the memory bus sets its floor. */
  bytes?: number;
  /** Where the host sets the pace: enough calls for V8 to have optimised the code. */
  warmUpCalls?: number;
  /** Whether it raises late errors on purpose. */
  faults?: boolean;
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
    case 'call':
      return call(spec);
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

function resize(spec: Spec, sizes: (sizes: number[]) => number[], shape: (shape: number[]) => number[]): Spec {
  if (spec.op === 'call') throw new Error('a call is built at its size, and cannot be resized');
  return spec.op === 'adam' ? { ...spec, sizes: sizes(spec.sizes) } : { ...spec, shape: shape(spec.shape) };
}

/** A workload of the same kind that takes a CPU no time. */
export const shrink = (spec: Spec) =>
  resize(
    spec,
    (sizes) => sizes.slice(0, 20).map(shrinkExtent),
    (shape) => shape.map(shrinkExtent),
  );

export const shrinkStep = (spec: StepSpec): StepSpec => ({
  ...spec,
  depth: 18,
  shape: [4, 3, 32, 32],
  classes: 4,
  width: 8,
});

export const enlarge = (spec: Spec, factor: number) =>
  resize(
    spec,
    (sizes) => sizes.map((size) => size * factor),
    (shape) => shape.with(0, shape[0] * factor),
  );
