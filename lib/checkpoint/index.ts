export { type Checkpoint, load } from './load.js';
export { loadState, type PlainValue, saveState, type Stateful } from './parts.js';
export { save } from './save.js';
export type { StateDict } from './state-dict.js';
