export { add, mul, relu, reluBackward } from './elementwise.js';
export { matmul } from './matmul.js';
export { argmax, indexSelect, softmax, sum } from './rows.js';
