// Replaces a file atomically and durably: the old one stays whole until the new one is entirely on disk.
import { closeSync, fchmodSync, fsync, lstatSync, openSync, readlinkSync, realpathSync, statSync } from 'node:fs';
import { open, rename } from 'node:fs/promises';
import { basename, dirname, isAbsolute, join } from 'node:path';
import { promisify } from 'node:util';
import type { Handle } from '../../binding.js';
import { native } from '../runtime/addon.js';
import { invalid, show } from '../runtime/errors.js';
import { Owned } from '../runtime/owned.js';
import { partialPathFor, removeAbandoned } from './partial.js';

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

export class Replacement {
  readonly descriptor: number;
  readonly #target: string;
  readonly #partial: string;
  readonly #removal: Owned<Handle>;

  constructor(path: string) {
    const existing = statSync(path, { throwIfNoEntry: false });
    if (path.endsWith('/') || (existing && !existing.isFile()))
      throw invalid('save', `expected path to name a regular file, got ${show(path)}`);
    this.#target = realTarget(path);
    this.#partial = partialPathFor(this.#target);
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
      await Promise.all([written, removeAbandoned(this.#target)]);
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
}
