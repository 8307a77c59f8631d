import * as ws from 'warpstep';

const product = (a, b) => ws.matmul(a, b);
/** [batch, time, heads × 2] as [batch, heads, time, 2]. */
const heads = (x) => x.reshape([2, 3, 2, 2]).permute([0, 2, 1, 3]);

// prettier-ignore
export default {
  matmul: [
    { shapes: [[2, 3], [3, 4]], fn: product },
    { shapes: [[2, 2, 3], [4, 3], [4]], fn: (x, weight, bias) => ws.matmul(x, weight.transpose(), { bias }) },
    { shapes: [[3, 3]], fn: (x) => ws.matmul(x, x) },
    { shapes: [[2, 2, 3], [2, 3, 2]], fn: product },
    { shapes: [[2, 3], [2, 3, 2], [2]], fn: (a, b, bias) => ws.matmul(a, b, { bias }) },
    { shapes: [[2, 1, 2, 3], [3, 3, 2]], fn: product },
    { shapes: [[2, 3, 8]], fn: (x) => ws.matmul(heads(x.slice(2, 0, 4)), heads(x.slice(2, 4)).transpose()) },
  ],
};
