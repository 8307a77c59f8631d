export { differentiable, type ForwardPass } from './differentiable.js';
export { gradients, type GradientsOptions } from './gradients.js';
export { detach, type Parameter, parameter } from './parameter.js';
