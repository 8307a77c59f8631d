export { type Checkpoint, load } from './load.js';
export { save } from './save.js';
export type { StateDict } from './state-dict.js';
