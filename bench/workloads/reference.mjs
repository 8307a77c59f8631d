// Types for the tests' float64 references. They have no annotations, so they are loaded out of the checker's sight.

/** @typedef {import('warpstep').DType} DType */
/** @typedef {ArrayLike<number>} Values */
/** @typedef {{ value: Values, m: Values, v: Values }} AdamState */
/** @typedef {{ loss: Values, grad: Values }} FocalResult */
/** @typedef {(logits: Values, labels: Values, classes: number, options: object) => FocalResult} Focal */

/** @param {string} name */
const load = (name) => import(new URL(`../../test/reference/${name}.mjs`, import.meta.url).href);

/** @type {{ sigmoidFocal: Focal, softmaxFocal: Focal }} */
export const { sigmoidFocal, softmaxFocal } = await load('focal');

/**
 * @type {{
 *   adamUpdate: (state: AdamState & { grad: Values }, options: object) => AdamState,
 *   clipFactor: (norm: number, maxGradNorm: number) => number,
 * }}
 */
export const { adamUpdate, clipFactor } = await load('adam');

/**
 * @type {{
 *   bytesPerElement: (dtype: DType) => number,
 *   castValue: (value: number, dtype: DType) => number,
 *   spacingAt: (value: number, dtype: DType) => number,
 * }}
 */
export const { bytesPerElement, castValue, spacingAt } = await load('cast');
