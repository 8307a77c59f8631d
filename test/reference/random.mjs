// The random numbers in plain JavaScript, on bigints.
const [WORD, LONG] = [(x) => BigInt.asUintN(32, x), (x) => BigInt.asUintN(64, x)];
const halves = (x) => [WORD(x), WORD(x >> 32n)];

/** Philox4x32-10, from four words of counter and two of key. */
export function philox(counter, key) {
  for (let round = 0n; round < 10n; round++) {
    const [[low0, high0], [low1, high1]] = [halves(0xd2511f53n * counter[0]), halves(0xcd9e8d57n * counter[2])];
    const [key0, key1] = [WORD(key[0] + round * 0x9e3779b9n), WORD(key[1] + round * 0xbb67ae85n)];
    counter = [high1 ^ counter[1] ^ key0, low1, high0 ^ counter[3] ^ key1, low0];
  }
  return counter;
}

/** The 64 random bits of each element of a draw. Only float64 uses the lower 32. */
function bitsOf(count, { seed, position = 0 }) {
  const block = (group) => philox([...halves(group), ...halves(BigInt(position))], halves(BigInt(seed)));
  const bits = [];
  for (let group = 0n; bits.length < count; group++) {
    const low = block(~group);
    bits.push(...block(group).map((high, i) => (high << 32n) | low[i]));
  }
  return bits;
}

/** `digits` is how many bits the dtype draws: 53 for float64, and 24 for the others. */
export function uniforms(count, key, digits) {
  return bitsOf(count, key)
    .slice(0, count)
    .map((bits) => Number(bits >> BigInt(64 - digits)) / 2 ** digits);
}

function boxMuller(radiusBits, turnBits) {
  const radius = Math.sqrt(-2 * Math.log(Number((radiusBits >> 11n) + 1n) / 2 ** 53));
  const angle = (2 * Math.PI * Number(turnBits >> 11n)) / 2 ** 53;
  return [radius * Math.cos(angle), radius * Math.sin(angle)];
}

/** A generator's normal values. Narrower dtypes than float64 take the middle of what the upper 32 bits leave open. */
export function normals(count, key, dtype) {
  const bits = bitsOf(count, key).map((all) => (dtype === 'float64' ? all : ((all >> 32n) << 32n) | (1n << 31n)));
  return Array.from({ length: count }, (_, i) => boxMuller(bits[i - (i % 2)], bits[i - (i % 2) + 1])[i % 2]);
}

function splitMix(state) {
  const first = LONG((LONG(state) ^ (LONG(state) >> 30n)) * 0xbf58476d1ce4e5b9n);
  const second = LONG((first ^ (first >> 27n)) * 0x94d049bb133111ebn);
  return second ^ (second >> 31n);
}

/** `randn` with a seed, from element `first` on. */
export function seededNormals(count, seed, first = 0) {
  const step = 0x9e3779b97f4a7c15n;
  const start = splitMix(BigInt(seed) + step);
  const output = (index) => splitMix(start + BigInt(2 * first + index) * step);
  return Array.from({ length: count }, (_, i) => boxMuller(output(2 * i), output(2 * i + 1))[0]);
}

/** Dropout's factor for each element, in the order of memory. */
export function dropoutFactors(count, key, p) {
  return uniforms(count, key, 32).map((uniform) => (uniform < p || p === 1 ? 0 : 1 / (1 - p)));
}
