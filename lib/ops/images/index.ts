export { conv2d, type ConvOptions } from './conv2d.js';
export { maxPool2d, type PoolOptions } from './max-pool.js';
export { upsampleNearest2d } from './upsample.js';
export type { Pair } from './windows.js';
