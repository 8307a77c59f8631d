import { inspect } from 'node:util';

export type ErrorCode =
  | 'ERR_INVALID_ARGUMENT'
  | 'ERR_DISPOSED'
  | 'ERR_OUT_OF_MEMORY'
  | 'ERR_DEVICE_UNAVAILABLE'
  | 'ERR_CUDA'
  | 'ERR_INVALID_LABEL'
  | 'ERR_DIVERGED'
  | 'ERR_COLLECTIVE_MISMATCH'
  | 'ERR_PEER_LOST'
  | 'ERR_TIMEOUT'
  | 'ERR_BAD_CHECKPOINT';

/** What warpstep throws. Tell causes apart by `code`; the message is for people. */
export class WarpstepError extends Error {
  override readonly name = 'WarpstepError';
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** A short rendering of any value, for a message. */
export function show(value: unknown): string {
  if (Array.isArray(value) && value.length <= 12 && value.every((item) => typeof item === 'number')) {
    return `[${value.join(', ')}]`;
  }
  return inspect(value, { depth: 0, maxArrayLength: 6, maxStringLength: 60, breakLength: Infinity }).slice(0, 200);
}

export function invalid(op: string, problem: string): WarpstepError {
  return new WarpstepError('ERR_INVALID_ARGUMENT', `${op}: ${problem}`);
}

export function unexpected(op: string, name: string, expected: string, received: unknown): WarpstepError {
  return invalid(op, `expected ${name} to be ${expected}, got ${show(received)}`);
}

export function disposed(op: string, name: string): WarpstepError {
  return new WarpstepError('ERR_DISPOSED', `${op}: ${name} has been disposed`);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
