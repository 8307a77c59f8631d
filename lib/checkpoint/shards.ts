// The index of a checkpoint that is cut into several files, as Hugging Face writes it: model.safetensors.index.json.
import { isAbsolute } from 'node:path';
import { show } from '../runtime/errors.js';
import { FormatProblem, isRecord, parseJson } from './header.js';

export interface ShardIndex {
  /** The shard of each tensor, as a path from the index's folder. */
  shardOf: Map<string, string>;
  metadata: Record<string, string>;
}

/** Only the name is judged. A shard may be a link to elsewhere, as every file in Hugging Face's cache is. */
function staysInFolder(name: string): boolean {
  return name !== '' && !name.includes('\0') && !isAbsolute(name) && !name.split('/').includes('..');
}

export function decodeIndex(json: Uint8Array): ShardIndex {
  const root = parseJson('the index', () => new TextDecoder('utf-8', { fatal: true }).decode(json));
  if (!isRecord(root) || !isRecord(root.weight_map))
    throw new FormatProblem('it is JSON, but not an index of shards: it has no weight_map');
  const shardOf = new Map<string, string>();
  for (const [name, shard] of Object.entries(root.weight_map)) {
    if (typeof shard !== 'string' || !staysInFolder(shard))
      throw new FormatProblem(
        `the shard of tensor ${show(name)} is ${show(shard)}, not a path inside the index's folder`,
      );
    shardOf.set(name, shard);
  }
  const notes = Object.entries(isRecord(root.metadata) ? root.metadata : {});
  const asText = (value: unknown) => (typeof value === 'string' ? value : JSON.stringify(value));
  return { shardOf, metadata: Object.fromEntries(notes.map(([key, value]) => [key, asText(value)])) };
}

/** The shard to take each tensor from, given the names that each holds. One that the index leaves out is taken too. */
export function assignShards({ shardOf }: ShardIndex, contents: ReadonlyMap<string, string[]>): Map<string, string> {
  const assigned = new Map<string, string>();
  for (const [shard, names] of contents) {
    for (const name of names.filter((held) => (shardOf.get(held) ?? shard) === shard)) {
      if (assigned.has(name)) {
        const both = `${show(assigned.get(name))} and ${show(shard)}`;
        throw new FormatProblem(`tensor ${show(name)} is in both ${both}, and the index does not say which to take`);
      }
      assigned.set(name, shard);
    }
  }
  for (const [name, shard] of shardOf) {
    if (!assigned.has(name)) throw new FormatProblem(`its shard ${show(shard)} lacks tensor ${show(name)}`);
  }
  return assigned;
}
