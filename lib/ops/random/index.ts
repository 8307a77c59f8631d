export { rand, randn, type RandomOptions } from './draw.js';
export { dropout, type DropoutOptions } from './dropout.js';
export { type GeneratorOptions, RandomGenerator } from './generator.js';
