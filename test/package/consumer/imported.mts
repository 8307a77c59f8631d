// This must compile, and each line under a @ts-expect-error must not.
import {
  FusedAdam,
  gradients,
  Graph,
  scope,
  sigmoidFocalLossWithGrad,
  Stream,
  type Tensor,
  withStream,
  zeros,
} from 'warpstep';
import { BatchNorm, Conv2d, Flatten, Linear, Module, Sequential } from 'warpstep/nn';

using logits = zeros([4, 3], { dtype: 'float16' });
using labels = zeros([4], { dtype: 'int32' });
using grad = zeros([4, 3], { dtype: 'float16' });
using optimizer = new FusedAdam([{ value: logits, grad }], { lossScale: 'dynamic' });
using stream = new Stream();

function step(): Tensor {
  const { loss } = sigmoidFocalLossWithGrad(logits, labels, { gradOutput: optimizer.lossScale, out: grad });
  optimizer.step();
  return loss;
}

export const scoped: Tensor = scope(step);
export const streamed: Tensor = withStream(stream, step);
export const captured: Tensor = Graph.capture(step).result;
export const values: Float32Array = await scoped.read('float32');
export const longs: BigInt64Array = await labels.read('int64');
export const shorts: Int16Array = labels.readSync('int16');
using both = sigmoidFocalLossWithGrad(logits, labels);
export const named: Record<string, Tensor> = { ...both };

class Network extends Module {
  body = new Sequential(new Conv2d(1, 4, [3, 3], { padding: 1 }), new BatchNorm(4), new Flatten());
  head = new Linear(16, 1, { bias: false });

  forward(images: Tensor): Tensor {
    return this.head.forward(this.body.forward(images));
  }
}

using network = new Network().train();
export const { images } = gradients(network.parameters(), () => {
  const batch = zeros([1, 1, 2, 2]);
  return { loss: network.forward(batch), images: batch };
});
export const missing: string[] = network.loadStateDict({}, { strict: false }).missing;

// @ts-expect-error: there is no loss
gradients(network.parameters(), () => ({ images }));
// @ts-expect-error: a weight is a parameter, not a tensor
network.head.weight = images;
// @ts-expect-error: the scope would end at the first await
scope(async () => step());
// @ts-expect-error: a promise is refused however it is made
scope(() => scoped.item());
// @ts-expect-error: the stream would be restored at the first await
withStream(stream, async () => step());
// @ts-expect-error: the capture would end at the first await
Graph.capture(async () => step());
// @ts-expect-error: not a dtype
zeros([1], { dtype: 'half' });
// @ts-expect-error: not an option
sigmoidFocalLossWithGrad(logits, labels, { gama: 2 });
