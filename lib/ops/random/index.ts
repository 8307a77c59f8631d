export { rand, randn, type RandomOptions } from './draw.js';
export { dropout, type DropoutOptions } from './dropout.js';
export { RandomGenerator } from './generator.js';
