// Keeps the network, the optimizer and the position in the data in one safetensors file.
import * as ws from 'warpstep';

/** @typedef {import('./network.mjs').Network} Network */

/**
 * Everything with a state dict, by the prefix of its keys in the file.
 * @type {(network: Network, optimizer: ws.FusedAdam) => [string, Pick<ws.FusedAdam, 'stateDict' | 'loadStateDict'>][]}
 */
const modulesOf = ({ norms }, optimizer) => [
  ['optimizer.', optimizer],
  ['norm0.', norms[0]],
  ['norm1.', norms[1]],
];

/** @type {(network: Network) => [string, ws.Tensor][]} */
const valuesOf = ({ weights, bias }) =>
  [...weights, bias].map(({ value }, i) => [i < weights.length ? `weight${i}` : 'bias', value]);

/** @type {(path: string, network: Network, optimizer: ws.FusedAdam, step: number) => Promise<void>} */
export function saveCheckpoint(path, network, optimizer, step) {
  const tensors = Object.fromEntries(valuesOf(network));
  for (const [prefix, module] of modulesOf(network, optimizer)) {
    for (const [key, tensor] of Object.entries(module.stateDict())) tensors[prefix + key] = tensor;
  }
  return ws.save(path, tensors, { metadata: { step: String(step) } });
}

/**
 * Returns the step to go on from.
 * @type {(path: string, network: Network, optimizer: ws.FusedAdam) => Promise<number>}
 */
export async function loadCheckpoint(path, network, optimizer) {
  const { tensors, metadata } = await ws.load(path);
  if (!/^\d+$/.test(metadata.step) || valuesOf(network).some(([key]) => !(key in tensors)))
    throw new Error(`${path} is not a checkpoint of this example`);
  const { dtype } = network.bias.value;
  if (tensors.bias.dtype !== dtype)
    throw new Error(`${path} holds a ${tensors.bias.dtype} run, and this device trains in ${dtype}`);
  for (const [key, value] of valuesOf(network)) value.copyFrom(tensors[key]);
  for (const [prefix, module] of modulesOf(network, optimizer)) {
    const own = Object.entries(tensors).filter(([key]) => key.startsWith(prefix));
    module.loadStateDict(Object.fromEntries(own.map(([key, tensor]) => [key.slice(prefix.length), tensor])));
  }
  for (const tensor of Object.values(tensors)) tensor.dispose();
  return Number(metadata.step);
}
