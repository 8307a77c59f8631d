// Seeded random values: every run, on every machine, tests the same numbers.
import { castValue, FLOAT_FORMATS } from '../reference/cast.mjs';

export class Random {
  #state;

  constructor(seed = 1) {
    this.#state = seed >>> 0;
  }

  /** 32 random bits: a Weyl sequence through an integer hash. */
  bits() {
    this.#state = (this.#state + 0x9e3779b9) >>> 0;
    let mixed = Math.imul(this.#state ^ (this.#state >>> 16), 0x85ebca6b);
    mixed = Math.imul(mixed ^ (mixed >>> 13), 0xc2b2ae35);
    return (mixed ^ (mixed >>> 16)) >>> 0;
  }

  /** In [low, high), with all 53 bits random. */
  uniform(low = 0, high = 1) {
    return low + ((high - low) * ((this.bits() >>> 11) * 2 ** 32 + this.bits())) / 2 ** 53;
  }

  /** In [low, high). */
  integer(low, high) {
    return Math.floor(this.uniform(low, high));
  }

  normal(mean = 0, std = 1) {
    return mean + std * Math.sqrt(-2 * Math.log(1 - this.uniform())) * Math.cos(2 * Math.PI * this.uniform());
  }

  pick(choices) {
    return choices[this.integer(0, choices.length)];
  }

  /** `count` integers in [low, high). */
  integers(count, low, high) {
    return Array.from({ length: count }, () => this.integer(low, high));
  }

  /** `count` values that `dtype` holds exactly: normal for floats and complex, over the whole range for integers. */
  values(count, dtype = 'float64', { mean = 0, std = 1 } = {}) {
    const draw = () => {
      if (dtype in FLOAT_FORMATS) return this.normal(mean, std);
      if (dtype === 'complex64') return [this.normal(mean, std), this.normal(mean, std)];
      if (dtype === 'bool') return this.bits() & 1;
      return (BigInt(this.bits()) << 32n) | BigInt(this.bits());
    };
    return Array.from({ length: count }, () => castValue(draw(), dtype));
  }
}
