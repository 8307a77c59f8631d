// Reads the example's first checkpoint layout, which has other keys, [inputs, outputs] weights and the optimizer's
// parameters in another order.
import type * as ws from 'warpstep';

const NEW_PREFIXES = new Map([
  ['weight0', 'network.0.weight'],
  ['norm0', 'network.1'],
  ['weight1', 'network.2.weight'],
  ['norm1', 'network.3'],
  ['weight2', 'network.4.weight'],
  ['bias', 'network.4.bias'],
]);
/** The old order was the three weights, the bias, and then each norm's weight and bias. */
const NEW_POSITIONS = [0, 3, 6, 7, 1, 2, 4, 5];

export const isOldLayout = (tensors: ws.StateDict): boolean => 'weight0' in tensors;

export function upgrade(tensors: ws.StateDict): ws.StateDict {
  const entries = Object.entries(tensors).map(([oldKey, tensor]): [string, ws.Tensor] => {
    const key = oldKey
      .replace(/^[^.]+/, (prefix) => NEW_PREFIXES.get(prefix) ?? prefix)
      .replace(/(?<=^optimizer\.state\.)[0-7](?=\.)/, (position) => String(NEW_POSITIONS[Number(position)]));
    const isLikeWeight = key !== oldKey || key.startsWith('optimizer.state.');
    return [key, isLikeWeight && tensor.shape.length === 2 ? tensor.transpose() : tensor];
  });
  return Object.fromEntries(entries);
}
