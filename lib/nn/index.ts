/// <reference lib="esnext.disposable" preserve="true" />
export { Module } from './module.js';
export { manualSeed, type Placement, type Seeded } from './building.js';
export { Dropout, type DropoutOptions } from './dropout.js';
export { Conv2d, type Conv2dOptions, MaxPool2d } from './images.js';
export { Embedding, Linear, type LinearOptions } from './linear.js';
export { BatchNorm, LayerNorm, type LayerNormOptions } from './norms.js';
export { type Layer, Sequential } from './sequential.js';
export type { LoadOptions, LoadReport } from './state.js';
export * from './stateless.js';
