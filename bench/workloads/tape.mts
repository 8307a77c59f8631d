// The two ends of a backward pass that is timed by itself, as if the op were in the middle of a model.
// `ws.differentiable` and `ws.parameter` would each add a copy of the gradient, so these use the library's own gateway.
import { createRequire } from 'node:module';
import * as ws from 'warpstep';

interface Upstream {
  total(): ws.Tensor;
  totalView(): { storage: { hasOneHolder: boolean }; strides: ws.Shape };
}

interface TapeNode {
  gradientOf(input: unknown): { add(contribution: ws.Tensor): void } | undefined;
  derive(result: ws.Tensor, backward: (upstream: Upstream) => void): void;
}

const require = createRequire(import.meta.url);
const { Operands } = require('../../dist/ops/operands.js') as {
  Operands: new (op: string) => { tensor(name: string, tensor: ws.Tensor): unknown };
};
const { launch } = require('../../dist/ops/gateway.js') as {
  launch: (
    operands: object,
    body: () => ws.Tensor,
    derivative: (node: TapeNode, result: ws.Tensor) => void,
  ) => ws.Tensor;
};

/** A stand-in for a loss, which launches nothing and gives `output` the gradient `upstream`. Its value is arbitrary. */
export function lossWithGradient(output: ws.Tensor, upstream: ws.Tensor): ws.Tensor {
  const operands = new Operands('lossWithGradient');
  const input = operands.tensor('output', output);
  return launch(
    operands,
    () => ws.empty([]),
    (node, result) => {
      const gradient = node.gradientOf(input);
      node.derive(result, () => gradient?.add(upstream));
    },
  );
}

/**
 * `value` as if an earlier layer had made it from the parameter `source`. Like a leaf in PyTorch, it takes a gradient
 * as it is if that was made for it alone, or is a part of the upstream gradient with the value's own layout. It copies
 * any other into `grad`.
 */
export function asActivation({ value, grad }: ws.Parameter, source: ws.Parameter, upstreamSize = 0): ws.Tensor {
  const operands = new Operands('asActivation');
  const input = operands.tensor('source', source.value);
  return launch(
    operands,
    () => value.permute([...value.shape.keys()]),
    (node, result) => {
      // The tape refuses an op that ignores a tracked operand.
      node.gradientOf(input);
      node.derive(result, (upstream) => {
        const { storage, strides } = upstream.totalView();
        const isPart = value.size < upstreamSize && strides.every((stride, dim) => stride === grad.strides[dim]);
        if (!(storage.hasOneHolder || isPart) || strides.includes(0)) grad.copyFrom(upstream.total());
      });
    },
  );
}

/** A random gradient with the dtype and layout of `output`. */
export const upstreamFor = (output: ws.Tensor) =>
  ws.scope(() => ws.parameter(output).grad.copyFrom(ws.randn(output.shape, { dtype: output.dtype, seed: 0 })));
