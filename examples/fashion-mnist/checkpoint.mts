import * as ws from 'warpstep';
import type * as nn from 'warpstep/nn';
import { isOldLayout, upgrade } from './old-checkpoint.mjs';

/** Loads what `saveState(path, { network, optimizer, step })` wrote, and returns the step to go on from. */
export async function loadCheckpoint(path: string, network: nn.Module, optimizer: ws.FusedAdam): Promise<number> {
  using file = await ws.load(path, { device: 'cpu' });
  const tensors = isOldLayout(file.tensors) ? upgrade(file.tensors) : file.tensors;
  const saved = tensors['network.0.weight'] as ws.Tensor | undefined;
  if (!saved || !/^\d+$/.test(file.metadata.step)) throw new Error(`${path} is not a checkpoint of this example`);
  const { dtype } = network.parameters()[0].value;
  if (saved.dtype !== dtype) throw new Error(`${path} holds a ${saved.dtype} run, and this device trains in ${dtype}`);
  const { step } = await ws.loadState({ tensors, metadata: file.metadata }, { network, optimizer });
  return Number(step);
}
