/// <reference lib="esnext.disposable" preserve="true" />
export { Module } from './module.js';
export { manualSeed, type Placement, type Seeded } from './building.js';
export { Embedding, Linear, type LinearOptions } from './linear.js';
export { BatchNorm } from './norms.js';
export { type Layer, Sequential } from './sequential.js';
export type { LoadOptions, LoadReport } from './state.js';
export * from './stateless.js';
