// Takes a GPU's memory and gives it back.
import * as ws from 'warpstep';
import { native } from '../../dist/runtime/addon.js';

export const MIB = 2 ** 20;

export const cardBytes = (device) => native.cudaInfo().gpus[Number(device.split(':')[1])].memoryBytes;

function tryToTake(device, bytes) {
  try {
    return ws.empty([bytes], { dtype: 'uint8', device });
  } catch (error) {
    if (error.code !== 'ERR_OUT_OF_MEMORY') throw error;
    return undefined;
  }
}

/** A request that fails makes the pool return what it has kept. */
export const emptyPool = (device) => void tryToTake(device, cardBytes(device));

/** Returns a graph that holds what is left. The pool grows in large steps, but a capture takes single pages. */
export function takeLastPages(device) {
  const pages = [];
  return ws.Graph.capture(() => {
    for (let page; (page = tryToTake(device, 2 * MIB));) pages.push(page);
    for (const page of pages) page.dispose();
  }, device);
}

/** Returns tensors that hold all of the card's free memory but about `spareBytes`. */
export function fillCard(device, spareBytes = 0) {
  emptyPool(device);
  const spare = ws.empty([spareBytes], { dtype: 'uint8', device });
  const held = [];
  for (let bytes = 2 ** 36; bytes >= 8 * MIB; bytes /= 2) {
    for (let tensor; (tensor = tryToTake(device, bytes));) held.push(tensor);
  }
  spare.dispose();
  emptyPool(device);
  return held;
}
