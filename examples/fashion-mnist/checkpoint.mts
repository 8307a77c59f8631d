// Keeps the network, the optimizer and the position in the data in one safetensors file.
import * as ws from 'warpstep';
import type * as nn from 'warpstep/nn';
import { isOldLayout, upgrade } from './old-checkpoint.mjs';

const [NETWORK, OPTIMIZER] = ['network.', 'optimizer.'];

const withPrefix = (prefix: string, state: ws.StateDict): ws.StateDict =>
  Object.fromEntries(Object.entries(state).map(([key, tensor]) => [prefix + key, tensor]));

const under = (prefix: string, state: ws.StateDict): ws.StateDict =>
  Object.fromEntries(
    Object.entries(state).flatMap(([key, tensor]) =>
      key.startsWith(prefix) ? [[key.slice(prefix.length), tensor]] : [],
    ),
  );

export function saveCheckpoint(path: string, network: nn.Module, optimizer: ws.FusedAdam, step: number): Promise<void> {
  const tensors = { ...withPrefix(NETWORK, network.stateDict()), ...withPrefix(OPTIMIZER, optimizer.stateDict()) };
  return ws.save(path, tensors, { metadata: { step: String(step) } });
}

/** Returns the step to go on from. */
export async function loadCheckpoint(path: string, network: nn.Module, optimizer: ws.FusedAdam): Promise<number> {
  const { value } = network.parameters()[0];
  const { tensors, metadata } = await ws.load(path, { device: value.device });
  ws.scope(() => {
    const state = isOldLayout(tensors) ? upgrade(tensors) : tensors;
    const saved = state[`${NETWORK}0.weight`] as ws.Tensor | undefined;
    if (!saved || !/^\d+$/.test(metadata.step)) throw new Error(`${path} is not a checkpoint of this example`);
    if (saved.dtype !== value.dtype)
      throw new Error(`${path} holds a ${saved.dtype} run, and this device trains in ${value.dtype}`);
    network.loadStateDict(under(NETWORK, state));
    optimizer.loadStateDict(under(OPTIMIZER, state));
  });
  for (const tensor of Object.values(tensors)) tensor.dispose();
  return Number(metadata.step);
}
