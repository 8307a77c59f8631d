export default { kernel: 'takes no tensor; test/ops/kernel.test.mjs has the ops that it makes' };
