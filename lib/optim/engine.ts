// An optimizer's parts on the device, and the launches of its step.
import type { AdamTableId, ListId, StreamId } from '../../binding.js';
import { Agreement } from '../distributed/agreement.js';
import { fuse } from '../distributed/buckets.js';
import { launch } from '../ops/gateway.js';
import { createAdamTable, createList } from '../ops/tables.js';
import { native } from '../runtime/addon.js';
import type { Owned, Resources } from '../runtime/owned.js';
import { streamFor } from '../runtime/stream.js';
import { withTemporary } from '../tensor/copy.js';
import { BulkWriter } from '../tensor/versions.js';
import { optionalSlot, slot, type View } from '../tensor/view.js';
import { Control } from './control.js';
import type { Distribute, Distribution } from './distribution.js';
import { allocateState, fieldsFor, type PartState } from './moments.js';
import type { Configuration } from './options.js';

export class Engine {
  readonly control: Control;
  readonly distribution: Distribution;
  readonly states: PartState[];
  readonly #table: Owned<AdamTableId>;
  readonly #grads: Owned<ListId>;
  readonly #stepWrites: BulkWriter;
  readonly #gradWrites: BulkWriter;
  readonly #agreement: Agreement | undefined;

  constructor(
    readonly configuration: Configuration,
    distribute: Distribute,
    owner: Resources,
  ) {
    const { op, place, parameters, communicator } = configuration;
    const [values, grads] = [parameters.map(({ value }) => value), parameters.map(({ grad }) => grad)];
    const control = (this.control = new Control(configuration, owner));
    const { parts, averaging, sharding } = (this.distribution = distribute(configuration, control, owner));
    if (communicator) {
      for (const { storage } of values) storage.noteWrite();
      launch(configuration, (call) => {
        fuse(op, communicator, 'broadcast', values, {}, call)();
      });
    }
    this.states = allocateState(op, place, parts, owner);
    this.#table = owner.add(createAdamTable(op, place, this.states));
    const gradEntries = grads.map((tensor) => ({ tensor }));
    this.#grads = owner.add(createList(op, place, gradEntries));
    if (communicator) averaging?.startOverlapping();
    // This also tells whoever else watches the gradients' memory that the optimizer's writes to it are unannounced.
    for (const storage of new Set(grads.map((grad) => grad.storage))) {
      storage.watchWrites((forGood) => {
        if (forGood) averaging?.stopOverlapping();
      });
    }
    control.watchValues();

    const moments = this.states.flatMap((state) => fieldsFor(state.value.dtype).map((field) => state[field] as View));
    const progress = [control.counters, control.lossScale];
    const averagedInPlace = communicator && !sharding ? grads : [];
    const writerOf = (views: View[]) => owner.add(new BulkWriter(views.map(({ storage }) => storage)));
    this.#stepWrites = writerOf([...values, ...moments, ...progress, control.groups.view, ...averagedInPlace]);
    this.#gradWrites = writerOf(grads);

    if (!communicator) return;
    // Shards differ by design, and their next step makes the values equal.
    const [shared, own] = sharding ? [progress, values] : [[...progress, ...values, ...moments], []];
    this.#agreement = new Agreement(communicator, shared, own);
    for (const [name, value] of Object.entries(configuration.fixedOptions)) this.#agreement.set(name, value);
    control.groups.reportTo(this.#agreement);
  }

  step(): void {
    const { averaging } = this.distribution;
    if (averaging) averaging.run(this.#agreement, this.#stepOnAverages);
    else this.#stepOnAverages();
  }

  readonly #stepOnAverages = () => {
    const { configuration, control } = this;
    const { sharding } = this.distribution;
    const { groups, lossScale, flags } = control;
    const stream = streamFor('step', configuration.place);
    this.#stepWrites.noteWrite();
    if (sharding && configuration.measuresNorm) {
      withTemporary('step', configuration.place, [], 'float64', (sum) => {
        native.adamMeasure(
          stream,
          this.#table.id,
          groups.length,
          slot(groups.view),
          slot(lossScale),
          slot(flags),
          slot(sum),
        );
        sharding.sumAcrossRanks(sum);
        this.#update(stream, sum);
      });
    } else {
      this.#update(stream);
    }
    sharding?.publish(control.skipFlag);
  };

  #update(stream: StreamId, sumOfSquares?: View): void {
    const { rule, maxGradNorm, growthInterval, skipNonFinite, gatherDType, communicator } = this.configuration;
    const { groups, lossScale, flags, counters } = this.control;
    native.adamOptimizerStep(
      stream,
      this.#table.id,
      groups.length,
      slot(groups.view),
      slot(lossScale),
      slot(flags),
      rule[0],
      rule[1],
      slot(counters),
      maxGradNorm,
      growthInterval,
      skipNonFinite,
      gatherDType !== undefined,
      optionalSlot(communicator?.failed),
      optionalSlot(sumOfSquares),
    );
  }

  zeroGrad(): void {
    const stream = streamFor('zeroGrad', this.configuration.place);
    this.#gradWrites.noteWrite();
    native.zeroList(stream, this.#grads.id);
  }
}
