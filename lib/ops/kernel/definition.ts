// Checks the definition of a user's kernel, and writes its CUDA source.
import { expectChoice, expectOptions, expectRecord, expectText } from '../../runtime/arguments.js';
import { invalid, show, unexpected } from '../../runtime/errors.js';
import { type DType, DTYPES } from '../../tensor/dtype.js';

const OP = 'kernel';
const NUMBER_DTYPES = ['int32', 'int64', 'float32', 'float64'] as const;
export type NumberDType = (typeof NUMBER_DTYPES)[number];

export interface KernelDefinition {
  /** Names it in errors and in profiles. */
  name: string;
  /**
   * The tensors that it reads, each a `const` pointer in `body`.
   * @defaultValue none
   */
  inputs?: Record<string, DType>;
  /** The tensors that it writes, each a pointer in `body`. */
  outputs: Record<string, DType>;
  /**
   * Its scalar arguments.
   * @defaultValue none
   */
  numbers?: Record<string, NumberDType>;
  /**
   * CUDA code that comes before the kernel, such as `__device__` functions.
   * @defaultValue none
   */
  header?: string;
  /** The kernel's statements. */
  body: string;
}

export interface Program {
  name: string;
  symbol: string;
  source: string;
  inputs: [string, DType][];
  outputs: [string, DType][];
  numbers: [string, NumberDType][];
}

// Far inside the 4 KiB that a launch's arguments may take.
const MOST_ARGUMENTS = 128;
const OWN_PREFIX = 'warpstep_';

const C_TYPES: Record<DType, string> = {
  float64: 'double',
  float32: 'float',
  float16: 'float16',
  bfloat16: 'bfloat16',
  float8_e5m2: 'unsigned char',
  float8_e4m3: 'unsigned char',
  uint64: 'unsigned long long',
  uint32: 'unsigned int',
  uint16: 'unsigned short',
  int64: 'long long',
  int32: 'int',
  int16: 'short',
  int8: 'signed char',
  uint8: 'unsigned char',
  bool: 'bool',
  complex64: 'float2',
};

/** A 16-bit float that converts to and from float, given the statements that do so. */
const narrowFloat = (name: string, narrow: string, widen: string) => `struct ${name} {
  unsigned short bits;
  ${name}() = default;
  __device__ ${name}(float value) { ${narrow} }
  __device__ operator float() const { float value; ${widen} return value; }
${['+', '-', '*', '/'].map((op) => `  __device__ ${name}& operator${op}=(float other) { return *this = float(*this) ${op} other; }`).join('\n')}
};`;

// NVRTC has no standard headers, and CUDA's own, such as cuda_fp16.h, do not come with it.
const PRELUDE = [
  '#define INFINITY __int_as_float(0x7f800000)',
  '#define NAN __int_as_float(0x7fffffff)',
  narrowFloat(
    'float16',
    'asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));',
    'asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));',
  ),
  narrowFloat(
    'bfloat16',
    'const unsigned wide = __float_as_uint(value); bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;',
    'value = __uint_as_float(unsigned(bits) << 16);',
  ),
];

function expectIdentifier(what: string, name: unknown): string {
  if (typeof name !== 'string' || !/^[A-Za-z]\w*$/.test(name) || name.startsWith(OWN_PREFIX))
    throw unexpected(OP, what, `a C identifier that starts with a letter, and not with ${OWN_PREFIX}`, name);
  return name;
}

function expectArguments<T extends string>(what: string, given: unknown, dtypes: readonly T[]): [string, T][] {
  return Object.entries(expectRecord(OP, what, given)).map(([name, dtype]) => [
    expectIdentifier(`each name in ${what}`, name),
    expectChoice(OP, `${what}.${name}`, dtype, dtypes),
  ]);
}

/** Each number has both a pointer and a value, so that one compiled kernel takes a tensor or a plain number for it. */
function sourceOf(
  { name, symbol, inputs, outputs, numbers }: Omit<Program, 'source'>,
  header: string,
  body: string,
): string {
  const parameters = [
    ...inputs.map(([input, dtype]) => `const ${C_TYPES[dtype]}* __restrict__ ${input}`),
    ...outputs.map(([output, dtype]) => `${C_TYPES[dtype]}* __restrict__ ${output}`),
    ...numbers.map(([, dtype], i) => `const ${C_TYPES[dtype]}* ${OWN_PREFIX}pointer${i}`),
    ...numbers.map(([, dtype], i) => `${C_TYPES[dtype]} ${OWN_PREFIX}value${i}`),
  ];
  const reads = numbers.map(([number, dtype], i) => {
    const pointer = `${OWN_PREFIX}pointer${i}`;
    return `const ${C_TYPES[dtype]} ${number} = ${pointer} ? *${pointer} : ${OWN_PREFIX}value${i};`;
  });
  // The compiler's messages then count the lines of the user's own strings.
  const part = (label: string) => `#line 1 "${name}.${label}"`;
  const signature = `extern "C" __global__ void ${symbol}(${parameters.join(', ')}) {`;
  return [
    ...PRELUDE,
    part('header'),
    header,
    '',
    part('signature'),
    signature,
    ...reads,
    part('body'),
    body,
    '',
    '}',
    '',
  ].join('\n');
}

export function programOf(definition: KernelDefinition): Program {
  const known = ['name', 'inputs', 'outputs', 'numbers', 'header', 'body'];
  const chosen = expectOptions(OP, expectRecord(OP, 'definition', definition), known, 'definition');
  const { inputs: givenInputs = {}, numbers: givenNumbers = {}, header = '' } = chosen;
  const name = expectIdentifier('name', chosen.name);
  const inputs = expectArguments('inputs', givenInputs, DTYPES);
  const outputs = expectArguments('outputs', chosen.outputs, DTYPES);
  const numbers = expectArguments('numbers', givenNumbers, NUMBER_DTYPES);
  if (outputs.length === 0) throw unexpected(OP, 'outputs', 'at least one name with its dtype', chosen.outputs);
  const names = [...inputs, ...outputs, ...numbers].map(([argument]) => argument);
  if (names.length > MOST_ARGUMENTS)
    throw invalid(OP, `expected at most ${MOST_ARGUMENTS} arguments, got ${names.length}`);
  const repeated = names.find((argument, index) => names.indexOf(argument) !== index);
  if (repeated) throw invalid(OP, `expected each argument to have a name of its own, got ${show(repeated)} twice`);
  const program = { name, symbol: `${OWN_PREFIX}kernel_${name}`, inputs, outputs, numbers };
  const source = sourceOf(
    program,
    header === '' ? '' : expectText(OP, 'header', header),
    expectText(OP, 'body', chosen.body),
  );
  return { ...program, source };
}
