// An optimizer's parts on the device, and the launches of its step.
import type { AdamTableId, ListId } from '../../binding.js';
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
    const { parts, sharding } = (this.distribution = distribute(configuration, control, owner));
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
    for (const { storage } of grads) storage.noteUnannouncedWrites();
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
    const op = 'step';
    const { configuration, distribution, control } = this;
    const { place, rule, maxGradNorm, growthInterval, skipNonFinite, communicator } = configuration;
    const { sharding } = distribution;
    const [stream, table] = [streamFor(op, place), this.#table.id];
    const update = (sumOfSquares?: View) => {
      native.adamOptimizerStep(
        stream,
        table,
        ...control.stateArguments(),
        ...rule,
        slot(control.counters),
        maxGradNorm,
        growthInterval,
        skipNonFinite,
        configuration.gatherDType !== undefined,
        optionalSlot(communicator?.failed),
        optionalSlot(sumOfSquares),
      );
    };
    distribution.withAveragedGradients(this.#agreement, () => {
      this.#stepWrites.noteWrite();
      if (sharding && configuration.measuresNorm) {
        withTemporary(op, place, [], 'float64', (sumOfSquares) => {
          native.adamMeasure(stream, table, ...control.stateArguments(), slot(sumOfSquares));
          sharding.sumAcrossRanks(sumOfSquares);
          update(sumOfSquares);
        });
      } else {
        update();
      }
      sharding?.publish(control.skipFlag);
    });
  }

  zeroGrad(): void {
    const stream = streamFor('zeroGrad', this.configuration.place);
    this.#gradWrites.noteWrite();
    native.zeroList(stream, this.#grads.id);
  }
}
