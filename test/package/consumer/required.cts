// In a .cts file this import is a `require`.
import { type Tensor, WarpstepError, zeros } from 'warpstep';
import { Linear } from 'warpstep/nn';

export const ones: Tensor = zeros([2]).fill(1);
export const projected: Tensor = new Linear(2, 2).forward(ones);
export const isFull = (error: unknown) => error instanceof WarpstepError && error.code === 'ERR_OUT_OF_MEMORY';
