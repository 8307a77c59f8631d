// Types for the tests' float64 references. Those are untyped JavaScript, so they are imported by a computed path.
import type { DType } from 'warpstep';

export type Values = ArrayLike<number>;
export interface AdamState {
  value: Values;
  m: Values;
  v: Values;
}
export interface FocalResult {
  loss: Values;
  grad: Values;
}
export type Focal = (logits: Values, labels: Values, classes: number, options: object) => FocalResult;

const load = async <Exports,>(name: string) =>
  (await import(new URL(`../../test/reference/${name}.mjs`, import.meta.url).href)) as Exports;

export const { sigmoidFocal, softmaxFocal } = await load<{ sigmoidFocal: Focal; softmaxFocal: Focal }>('focal');

export const { adamUpdate, clipFactor } = await load<{
  adamUpdate: (state: AdamState & { grad: Values }, options: object) => AdamState;
  clipFactor: (norm: number, maxGradNorm: number) => number;
}>('adam');

export const { bytesPerElement, castValue, spacingAt } = await load<{
  bytesPerElement: (dtype: DType) => number;
  castValue: (value: number, dtype: DType) => number;
  spacingAt: (value: number, dtype: DType) => number;
}>('cast');
