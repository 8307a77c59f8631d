// Merges the ranks' output a whole line at a time.
import type { Readable, Writable } from 'node:stream';

// Output that never ends a line is passed on in pieces, rather than held without bound.
const LONGEST_LINE = 1 << 20;
const LINE = /[^\r\n]*(?:\r\n|[\r\n])/g;

/** A carriage return ends a line too, so that progress bars move. Resolves when the source has closed. */
export function copyLabelled(source: Readable, label: string, destination: Writable): Promise<void> {
  let unfinished = '';
  // latin1 maps bytes to characters one to one, so any encoding passes through unchanged.
  const emit = (lines: string) =>
    destination.write(
      lines.replace(LINE, (line) => label + line),
      'latin1',
    );
  const flush = () => {
    if (unfinished !== '') emit(`${unfinished}\n`);
    unfinished = '';
  };
  source.setEncoding('latin1').on('data', (chunk: string) => {
    const end = Math.max(chunk.lastIndexOf('\n'), chunk.lastIndexOf('\r')) + 1;
    if (end > 0) emit(unfinished + chunk.slice(0, end));
    unfinished = end > 0 ? chunk.slice(end) : unfinished + chunk;
    if (unfinished.length > LONGEST_LINE) flush();
  });
  return new Promise((resolve) => {
    source.on('close', () => {
      flush();
      resolve();
    });
  });
}
