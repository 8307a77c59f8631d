import { type GroupOption, resolveGroup } from '../distributed/process-group.js';
import { dropout, RandomGenerator } from '../ops/random/index.js';
import { expectNumber, expectOptions, FRACTION } from '../runtime/arguments.js';
import { expectAtMost, makeReadOnly, strictClass } from '../runtime/strict.js';
import { Tensor } from '../tensor/tensor.js';
import { defineField, makeState, type Placement, type Seeded, takeSeed } from './building.js';
import { Module, SETTINGS } from './module.js';

export type DropoutOptions = Pick<Placement, 'device'> & Seeded & GroupOption;

/** In training mode, zeroes each element with probability `p` and scales the rest. Each rank draws its own masks. */
export class Dropout extends Module {
  declare p: number;
  /** Its state is the same on every rank, so one rank's checkpoint resumes them all. */
  readonly generator: RandomGenerator;

  constructor(p: number, options?: DropoutOptions) {
    super();
    const op = 'Dropout';
    expectAtMost(op, 2, arguments);
    defineField(this, 'p', p, (value) => expectNumber(op, 'p', value, FRACTION));
    const chosen = expectOptions(op, options, ['device', 'seed', 'group']);
    const { communicator, place } = resolveGroup(op, chosen.group);
    const placed = { device: chosen.device ?? place?.name, subsequence: communicator?.rank };
    this.generator = makeState(op, () => new RandomGenerator(takeSeed(op, chosen.seed), placed));
    makeReadOnly(op, this as Dropout, ['generator']);
  }

  forward(x: Tensor): Tensor {
    const view = Tensor.viewOf('Dropout.forward', 'x', x);
    const { p, generator } = this;
    return this.training && p > 0 ? dropout(x, { p, generator }) : Tensor.sharing(view);
  }

  /** @internal */
  override [SETTINGS](): unknown[] {
    return [this.p];
  }
}

strictClass(Dropout, { sealed: {} });
