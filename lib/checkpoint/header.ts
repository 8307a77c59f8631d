// The safetensors format: a little-endian 64-bit length, that many bytes of JSON, then the tensors' bytes.
import { invalid, messageOf, show } from '../runtime/errors.js';
import { BYTES, type DType, DTYPES } from '../tensor/dtype.js';
import { isCountable, MAX_RANK, type Shape, sizeOf } from '../tensor/shape.js';

export const LENGTH_BYTES = 8;
export const MAX_HEADER_BYTES = 100_000_000;

const FILE_DTYPES: Record<DType, string> = {
  float64: 'F64',
  float32: 'F32',
  float16: 'F16',
  bfloat16: 'BF16',
  float8_e5m2: 'F8_E5M2',
  float8_e4m3: 'F8_E4M3',
  int64: 'I64',
  int32: 'I32',
  int16: 'I16',
  int8: 'I8',
  uint64: 'U64',
  uint32: 'U32',
  uint16: 'U16',
  uint8: 'U8',
  bool: 'BOOL',
  complex64: 'C64',
};

const DEEPEST_NESTING = 128;
const METADATA = '__metadata__';
/** In the metadata: a JSON list of [stored, true] names, for tensors whose names the format cannot hold. */
const RENAMED = 'warpstep.renamed';
const LONE_SURROGATE = /\p{Surrogate}/u;

export interface Entry {
  name: string;
  dtype: DType;
  shape: Shape;
}

export interface Header {
  /** In the order of their bytes, which follow one another without gaps. */
  entries: Entry[];
  metadata: Record<string, string>;
}

export function byteLengthOf({ dtype, shape }: Entry): number {
  return sizeOf(shape) * BYTES[dtype];
}

/** Why a file is not a valid checkpoint. */
export class FormatProblem extends Error {}

export function encodeHeader({ entries, metadata }: Header): Buffer {
  if (Object.hasOwn(metadata, RENAMED)) throw invalid('save', `the metadata key '${RENAMED}' is reserved`);
  const broken = Object.entries(metadata)
    .flat()
    .find((text) => LONE_SURROGATE.test(text));
  if (broken !== undefined) throw invalid('save', `expected metadata to be well-formed Unicode, got ${show(broken)}`);
  const taken = new Set(entries.map(({ name }) => name));
  const renamed: [string, string][] = [];
  let offset = 0;
  const fields = entries.map((entry): [string, object] => {
    let stored = entry.name;
    if (stored === METADATA || LONE_SURROGATE.test(stored)) {
      stored = `renamed.${renamed.length}`;
      while (taken.has(stored)) stored += '_';
      renamed.push([stored, entry.name]);
    }
    return [
      stored,
      { dtype: FILE_DTYPES[entry.dtype], shape: entry.shape, data_offsets: [offset, (offset += byteLengthOf(entry))] },
    ];
  });
  const notes = renamed.length > 0 ? { ...metadata, [RENAMED]: JSON.stringify(renamed) } : metadata;
  if (Object.keys(notes).length > 0) fields.unshift([METADATA, notes]);

  const json = JSON.stringify(Object.fromEntries(fields));
  // Spaces bring the data to a multiple of 8 bytes, so that other readers can map it.
  const length = Math.ceil(Buffer.byteLength(json) / 8) * 8;
  if (length > MAX_HEADER_BYTES)
    throw invalid('save', `expected the names and metadata to fit in ${MAX_HEADER_BYTES} bytes, got ${length}`);
  const bytes = Buffer.alloc(LENGTH_BYTES + length, ' ');
  bytes.writeBigUInt64LE(BigInt(length));
  bytes.write(json, LENGTH_BYTES);
  return bytes;
}

const JSON_FILE = 'JSON; if it is an index of shards, give it a name that ends in .json';
const OTHER_FORMATS: [start: string, words: string][] = [
  ['version https://git-lfs', 'a Git LFS pointer; fetch the real file with `git lfs pull`'],
  ['PK\x03\x04', "a zip archive, such as PyTorch's .pt or .pth; convert it with safetensors.torch.save_file"],
  ['\x80\x02\x8a', "a pickle, such as PyTorch's old .pt; convert it with safetensors.torch.save_file"],
  ['\x80\x04\x95', 'a pickle; convert it with safetensors.torch.save_file'],
  ['{"', JSON_FILE],
  ['{\n', JSON_FILE],
  ['{\r\n', JSON_FILE],
  ['\x1f\x8b\x08', 'compressed with gzip; unpack it first'],
];

/** `start` is the file's first 32 bytes, or all of a shorter one. */
export function headerLength(start: Buffer, fileBytes: number): number {
  const length = start.length < LENGTH_BYTES ? Infinity : Number(start.readBigUInt64LE());
  if (length <= MAX_HEADER_BYTES && LENGTH_BYTES + length <= fileBytes) return length;
  const text = start.toString('latin1');
  const other = OTHER_FORMATS.find(([magic]) => text.startsWith(magic));
  if (other) throw new FormatProblem(`it is not safetensors but ${other[1]}`);
  if (start.length <= LENGTH_BYTES) throw new FormatProblem(`it is empty or truncated, at ${fileBytes} bytes`);
  if (length <= MAX_HEADER_BYTES)
    throw new FormatProblem(`it is truncated: its header claims ${length} bytes, and the file has ${fileBytes}`);
  throw new FormatProblem(
    `it is not safetensors, or its header is too large: it claims ${length} bytes, and the limit is 100 MB`,
  );
}

export function isRecord(value: unknown): value is Record<string, unknown> {
  return typeof value === 'object' && value !== null && !Array.isArray(value);
}

function isCounts(value: unknown): value is number[] {
  return Array.isArray(value) && value.every((item) => Number.isSafeInteger(item) && (item as number) >= 0);
}

/** JSON.parse would take seconds and gigabytes over a long run of brackets. */
function refuseDeepNesting(text: string): string {
  for (let at = 0, depth = 0, quoted = false; at < text.length; at++) {
    const character = text[at];
    if (character === '"') quoted = !quoted;
    else if (quoted) at += character === '\\' ? 1 : 0;
    else if (character === ']' || character === '}') depth--;
    else if ((character === '[' || character === '{') && ++depth > DEEPEST_NESTING)
      throw new Error(`it nests more than ${DEEPEST_NESTING} deep`);
  }
  return text;
}

export function parseJson(what: string, decode: () => string): unknown {
  try {
    return JSON.parse(refuseDeepNesting(decode()));
  } catch (error) {
    throw new FormatProblem(`${what} is not valid JSON (${messageOf(error)})`);
  }
}

function decodeEntry(name: string, field: unknown): Entry & { begin: number; end: number } {
  const problem = (words: string) => new FormatProblem(`tensor ${show(name)} ${words}`);
  if (!isRecord(field)) throw problem(`is described by ${show(field)}, not an object`);
  const dtype = DTYPES.find((known) => FILE_DTYPES[known] === field.dtype);
  const { shape, data_offsets: offsets } = field;
  if (!dtype) throw problem(`has the unsupported dtype ${show(field.dtype)}`);
  if (!isCounts(shape) || !isCountable(shape)) throw problem(`has the invalid shape ${show(shape)}`);
  if (shape.length > MAX_RANK) throw problem(`has ${shape.length} dims, and the limit is ${MAX_RANK}`);
  if (!isCounts(offsets) || offsets.length !== 2) throw problem(`has the invalid data_offsets ${show(offsets)}`);
  const entry = { name, dtype, shape, begin: offsets[0], end: offsets[1] };
  if (entry.end - entry.begin !== byteLengthOf(entry)) {
    throw problem(
      `of ${dtype} ${show(shape)} needs ${byteLengthOf(entry)} bytes, and its data_offsets span ${entry.end - entry.begin}`,
    );
  }
  return entry;
}

function decodeRenamed(text: string): Map<string, string> {
  const pairs = parseJson(`the metadata ${RENAMED}`, () => text);
  const isPair = (pair: unknown) =>
    Array.isArray(pair) && pair.length === 2 && pair.every((name) => typeof name === 'string');
  if (!Array.isArray(pairs) || !pairs.every(isPair))
    throw new FormatProblem(`the metadata ${RENAMED} is not a list of pairs of names`);
  return new Map(pairs as [string, string][]);
}

export function decodeHeader(json: Uint8Array, dataBytes: number): Header {
  const root = parseJson('it is not safetensors: its header', () =>
    new TextDecoder('utf-8', { fatal: true }).decode(json),
  );
  if (!isRecord(root)) throw new FormatProblem('it is not safetensors: its header is not a JSON object');
  const notes = root[METADATA] ?? {};
  if (!isRecord(notes) || Object.values(notes).some((value) => typeof value !== 'string')) {
    throw new FormatProblem(`its ${METADATA} is not a map of strings`);
  }
  const { [RENAMED]: renamedText = '[]', ...metadata } = notes as Record<string, string | undefined>;
  const renamed = decodeRenamed(renamedText);

  const entries = Object.entries(root)
    .filter(([name]) => name !== METADATA)
    .map(([name, field]) => decodeEntry(renamed.get(name) ?? name, field))
    .sort((a, b) => a.begin - b.begin || a.end - b.end);
  if (new Set(entries.map(({ name }) => name)).size < entries.length)
    throw new FormatProblem('two of its tensors have the same name');
  let covered = 0;
  for (const { name, begin, end } of entries) {
    if (begin !== covered)
      throw new FormatProblem(
        `tensor ${show(name)} ${begin < covered ? 'overlaps' : 'leaves a gap after'} the one before it`,
      );
    covered = end;
  }
  if (covered > dataBytes)
    throw new FormatProblem(`it is truncated: its tensors need ${covered} bytes, and it holds ${dataBytes}`);
  if (covered < dataBytes) throw new FormatProblem(`it has ${dataBytes - covered} bytes after its last tensor`);
  return { entries, metadata: metadata as Record<string, string> };
}
