// Names for what is still being written, which say who is writing it. The launcher uses this, so it loads no addon.
import { createHash, randomBytes } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { readdir, rm, stat } from 'node:fs/promises';
import { hostname } from 'node:os';
import { basename, dirname, join } from 'node:path';

// In /proc/PID/stat, counted from the field after the name.
const START_TIME_FIELD = 19;
// Another host's processes cannot be seen, so its writer counts as gone after this long without a write.
const LONGEST_PAUSE_MS = 3_600_000;

/** A pid with its start time, since a restarted container has the same pid. A process that is gone has no start time. */
function writerName(pid: number): string {
  try {
    return `${pid}.${readFileSync(`/proc/${pid}/stat`, 'latin1').split(') ').slice(-1)[0].split(' ')[START_TIME_FIELD]}`;
  } catch {
    return `${pid}.`;
  }
}

const tagOf = (text: string) => createHash('sha256').update(text).digest('hex').slice(0, 12);
const prefixFor = (target: string) => `.warpstep-${tagOf(basename(target))}-`;

export const isPartialFile = (path: string): boolean => /^\.warpstep-.*\.partial$/.test(basename(path));

/** A new hidden path beside `target`. */
export function partialPathFor(target: string): string {
  const writer = `${tagOf(hostname())}-${writerName(process.pid)}`;
  return join(dirname(target), `${prefixFor(target)}${writer}-${randomBytes(4).toString('hex')}.partial`);
}

/** Removes what killed processes left on their way to `target`. It never rejects, since it is only tidying. */
export async function removeAbandoned(target: string): Promise<void> {
  const [directory, prefix] = [dirname(target), prefixFor(target)];
  const names = await readdir(directory).catch(() => []);
  const removeIfAbandoned = async (name: string) => {
    const [host, writer] = name.slice(prefix.length).split('-');
    const path = join(directory, name);
    const abandoned =
      host === tagOf(hostname())
        ? writer !== writerName(parseInt(writer))
        : Date.now() - (await stat(path)).mtimeMs > LONGEST_PAUSE_MS;
    if (abandoned) await rm(path, { recursive: true });
  };
  await Promise.allSettled(names.filter((name) => name.startsWith(prefix)).map(removeIfAbandoned));
}
