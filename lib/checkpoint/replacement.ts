// Replaces a file atomically and durably: the old one stays whole until the new one is entirely on disk.
import { createHash, randomBytes } from 'node:crypto';
import {
  closeSync,
  fchmodSync,
  fsync,
  lstatSync,
  openSync,
  readFileSync,
  readlinkSync,
  realpathSync,
  statSync,
} from 'node:fs';
import { open, readdir, rename, rm, stat } from 'node:fs/promises';
import { hostname } from 'node:os';
import { basename, dirname, isAbsolute, join } from 'node:path';
import { promisify } from 'node:util';
import type { Handle } from '../../binding.js';
import { native } from '../runtime/addon.js';
import { invalid, show } from '../runtime/errors.js';
import { Owned } from '../runtime/owned.js';
import { PARTIAL_END, PARTIAL_START } from './partial.js';

// In /proc/PID/stat, counted from the field after the name.
const START_TIME_FIELD = 19;
// Another host's processes cannot be seen, so its writer counts as gone after this long without a write.
const LONGEST_PAUSE_MS = 3_600_000;

/** The latest replacement of each path, so that those under way together land in the order they began. */
const latest = new Map<string, Promise<unknown>>();

/** The file that opening `path` would reach, which need not exist yet. `..` is left to the system, since it may follow a link. */
function realTarget(path: string): string {
  const directory = realpathSync.native(dirname(path));
  const file = join(directory, basename(path));
  if (!lstatSync(file, { throwIfNoEntry: false })?.isSymbolicLink()) return file;
  const link = readlinkSync(file);
  return realTarget(isAbsolute(link) ? link : `${directory}/${link}`);
}

/** A pid with its start time, since a restarted container has the same pid. A process that is gone has no start time. */
function writerName(pid: number): string {
  try {
    return `${pid}.${readFileSync(`/proc/${pid}/stat`, 'latin1').split(') ').slice(-1)[0].split(' ')[START_TIME_FIELD]}`;
  } catch {
    return `${pid}.`;
  }
}

const tagOf = (text: string) => createHash('sha256').update(text).digest('hex').slice(0, 12);

export class Replacement {
  readonly descriptor: number;
  readonly #target: string;
  readonly #prefix: string;
  readonly #partial: string;
  readonly #removal: Owned<Handle>;

  constructor(path: string) {
    const existing = statSync(path, { throwIfNoEntry: false });
    if (path.endsWith('/') || (existing && !existing.isFile()))
      throw invalid('save', `expected path to name a regular file, got ${show(path)}`);
    this.#target = realTarget(path);
    this.#prefix = `${PARTIAL_START}${tagOf(basename(this.#target))}-`;
    const writer = `${tagOf(hostname())}-${writerName(process.pid)}`;
    this.#partial = join(
      dirname(this.#target),
      `${this.#prefix}${writer}-${randomBytes(4).toString('hex')}${PARTIAL_END}`,
    );
    this.#removal = new Owned(native.ownPartialFile(this.#partial));
    this.descriptor = openSync(this.#partial, 'wx', existing ? 0o600 : 0o666);
    if (existing) fchmodSync(this.descriptor, existing.mode);
  }

  /** Puts the new file in place once `written` resolves, or removes it if that rejects. */
  commitAfter(written: Promise<unknown>): Promise<void> {
    const done = this.#commit(written, latest.get(this.#target));
    const settled: Promise<unknown> = Promise.allSettled([done, latest.get(this.#target)]).then(
      () => latest.get(this.#target) === settled && latest.delete(this.#target),
    );
    latest.set(this.#target, settled);
    return done;
  }

  async #commit(written: Promise<unknown>, earlier: Promise<unknown> | undefined): Promise<void> {
    try {
      await Promise.all([written, this.#removeAbandoned()]);
      await promisify(fsync)(this.descriptor);
      await earlier;
      await rename(this.#partial, this.#target);
    } finally {
      closeSync(this.descriptor);
      this.#removal.dispose();
    }
    const directory = await open(dirname(this.#target));
    await directory.sync().finally(() => directory.close());
  }

  /** A process that was killed while saving this file left its partial one behind. Tidying must never fail a save. */
  async #removeAbandoned(): Promise<void> {
    const directory = dirname(this.#target);
    const names = await readdir(directory).catch(() => []);
    const removeIfAbandoned = async (name: string) => {
      const [host, writer] = name.slice(this.#prefix.length).split('-');
      const path = join(directory, name);
      const abandoned =
        host === tagOf(hostname())
          ? writer !== writerName(parseInt(writer))
          : Date.now() - (await stat(path)).mtimeMs > LONGEST_PAUSE_MS;
      if (abandoned) await rm(path);
    };
    await Promise.allSettled(names.filter((name) => name.startsWith(this.#prefix)).map(removeIfAbandoned));
  }
}
