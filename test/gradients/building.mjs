import * as ws from 'warpstep';

export const FLOATS = ['float64', 'float32', 'float16', 'bfloat16'];

export const learnt = (values, options) => ws.parameter(ws.tensor(values, options));
export const sumOfSquares = (x) => ws.sum(ws.mul(x, x));
export const valuesIn = (tensor) => Array.from(tensor.readSync('float64'));
