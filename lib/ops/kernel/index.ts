import type { Extents, KernelId } from '../../../binding/kernels.js';
import { native } from '../../runtime/addon.js';
import {
  ANY_NUMBER,
  expectNumber,
  expectOptions,
  expectRecord,
  INTEGER,
  integersIn,
  type Range,
} from '../../runtime/arguments.js';
import { CPU, cudaInfo, type Place } from '../../runtime/device.js';
import { invalid, unexpected, WarpstepError } from '../../runtime/errors.js';
import { Owned } from '../../runtime/owned.js';
import { strict } from '../../runtime/strict.js';
import { DTYPE_CODES, INTEGERS, NUMBERS } from '../../tensor/dtype.js';
import { findOverlap } from '../../tensor/overlap.js';
import { type Scalar, Tensor } from '../../tensor/tensor.js';
import type { View } from '../../tensor/view.js';
import { defineOp, launch } from '../gateway.js';
import type { Operands } from '../operands.js';
import { imageOf } from './compile.js';
import { type KernelDefinition, type NumberDType, type Program, programOf } from './definition.js';

export type { KernelDefinition };

export interface KernelGrid {
  /** The number of blocks, or up to three extents. With none, nothing runs. */
  blocks: number | readonly number[];
  /** The threads in each block, or up to three extents: 1024 at most in all. */
  threads: number | readonly number[];
  /**
   * The size of each block's `extern __shared__` array.
   * @defaultValue 0
   */
  sharedBytes?: number;
}

/** Queues the kernel on the current stream. A number may be given as a tensor of one element. */
export type Kernel = (args: Record<string, Scalar>, grid: KernelGrid) => void;

const INT32_MAX = 2 ** 31 - 1;
const MOST_THREADS = 1024;
const BLOCKS = [INT32_MAX, 65535, 65535].map((most) => integersIn(0, most));
const THREADS = [MOST_THREADS, MOST_THREADS, 64].map((most) => integersIn(1, most));
const SHARED_BYTES = integersIn(0, INT32_MAX);
const CELL_BYTES = 8;

const NUMBER_KINDS: Record<NumberDType, { range: Range; write(cells: Buffer, value: number, at: number): void }> = {
  int32: { range: integersIn(-INT32_MAX - 1, INT32_MAX), write: (cells, value, at) => cells.writeInt32LE(value, at) },
  int64: { range: INTEGER, write: (cells, value, at) => cells.writeBigInt64LE(BigInt(value), at) },
  float32: { range: ANY_NUMBER, write: (cells, value, at) => cells.writeFloatLE(value, at) },
  float64: { range: ANY_NUMBER, write: (cells, value, at) => cells.writeDoubleLE(value, at) },
};

function expectExtents(op: string, name: string, given: unknown, ranges: readonly Range[]): Extents {
  if (!Array.isArray(given)) return [expectNumber(op, name, given, ranges[0]), 1, 1];
  if (given.length < 1 || given.length > 3) throw unexpected(op, name, 'a number, or an array of one to three', given);
  return ranges.map((range, i) =>
    i < given.length ? expectNumber(op, `${name}[${i}]`, given[i], range) : 1,
  ) as Extents;
}

function expectGrid(op: string, grid: KernelGrid): { blocks: Extents; threads: Extents; sharedBytes: number } {
  const chosen = expectOptions(op, expectRecord(op, 'grid', grid), ['blocks', 'threads', 'sharedBytes'], 'grid');
  const blocks = expectExtents(op, 'blocks', chosen.blocks, BLOCKS);
  const threads = expectExtents(op, 'threads', chosen.threads, THREADS);
  if (threads[0] * threads[1] * threads[2] > MOST_THREADS)
    throw unexpected(op, 'threads', `at most ${MOST_THREADS} in all`, chosen.threads);
  return { blocks, threads, sharedBytes: expectNumber(op, 'sharedBytes', chosen.sharedBytes, SHARED_BYTES, 0) };
}

function expectArguments(operands: Operands, program: Program, args: Record<string, Scalar>) {
  const { op } = operands;
  const names = [...program.inputs, ...program.outputs, ...program.numbers].map(([name]) => name);
  const given = expectOptions(op, expectRecord(op, 'args', args), names, 'args');
  const inputs = program.inputs.map(([name, dtype]) => operands.tensor(name, given[name], [dtype]));
  const outputs = program.outputs.map(([name, dtype]) => operands.updated(name, given[name], [dtype]));
  const numbers = program.numbers.map(([name, dtype]) =>
    given[name] instanceof Tensor
      ? operands.element(name, given[name], INTEGERS.includes(dtype) ? INTEGERS : NUMBERS)
      : expectNumber(op, name, given[name], NUMBER_KINDS[dtype].range),
  );
  const shared = findOverlap(outputs, outputs.length)?.map((index) => program.outputs[index][0]);
  if (shared) throw invalid(op, `expected the outputs ${shared.join(' and ')} to be apart, got ones that share memory`);
  return { inputs, outputs, numbers };
}

function rowOf(view: View | number): number[] {
  if (typeof view === 'number' || view.size === 0) return [0, 0, 0, 0];
  return [view.storage.id, view.offset, DTYPE_CODES.get(view.dtype) ?? 0, view.size];
}

/**
 * Your own CUDA kernel, compiled by NVRTC on first use and cached on disk. Its signature is written from `inputs`,
 * `outputs` and `numbers`, and it sees each tensor in row-major order. Nothing checks its indices.
 */
export const kernel = strict(function kernel(definition: KernelDefinition): Kernel {
  const program = programOf(definition);
  const op = program.name;
  const loaded = new Map<Place, Owned<KernelId>>();
  const loadOn = (place: Place): KernelId => {
    if (place === CPU)
      throw new WarpstepError(
        'ERR_DEVICE_UNAVAILABLE',
        `${op}: a CUDA kernel needs a GPU, and its tensors are on the cpu`,
      );
    let code = loaded.get(place);
    if (!code) {
      const image = imageOf(program, cudaInfo().gpus[place.index].capability);
      loaded.set(place, (code = new Owned(native.loadKernel(place.index, program.symbol, op, image))));
    }
    return code.id;
  };

  return defineOp(op, (operands, args: Record<string, Scalar>, grid: KernelGrid) => {
    const { inputs, outputs, numbers } = expectArguments(operands, program, args);
    const { blocks, threads, sharedBytes } = expectGrid(op, grid);
    launch(operands, (call) => {
      const code = loadOn(call.place);
      if (blocks.includes(0)) return;
      const cells = Buffer.alloc(CELL_BYTES * numbers.length);
      const read = inputs.map((view) => call.input(view));
      const scalars = program.numbers.map(([, dtype], i) => {
        const number = numbers[i];
        if (typeof number === 'number') NUMBER_KINDS[dtype].write(cells, number, CELL_BYTES * i);
        return typeof number === 'number' || number.dtype === dtype
          ? call.input(number)
          : call.copyOf(number, undefined, dtype);
      });
      const written = outputs.map((view) => call.output(view, { preserve: true }));
      const views = Float64Array.from([...read, ...written, ...scalars].flatMap(rowOf));
      native.launchKernel(call.stream, code, ...blocks, ...threads, sharedBytes, views, cells);
    });
  });
});
