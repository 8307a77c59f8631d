export { add, mul, relu, reluBackward } from './elementwise.js';
export { argmax, indexSelect, softmax, sum } from './rows.js';
