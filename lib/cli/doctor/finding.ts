/** 'absent' is something that warpstep works without; 'failed' is something that stops it. */
export type Finding =
  | { name: string; status: 'ok'; detail: string }
  | { name: string; status: 'absent' | 'failed'; detail: string; remedy: string };
