// Each parameter group's settings: on the device for the step, and on the host for the user to read.
import type { StateReader } from '../checkpoint/state-dict.js';
import type { Agreement } from '../distributed/agreement.js';
import { integersIn, NON_NEGATIVE } from '../runtime/arguments.js';
import { refuseInCapture, WOULD_FREEZE } from '../runtime/capture.js';
import type { Resources } from '../runtime/owned.js';
import { fill } from '../tensor/copy.js';
import { upload } from '../tensor/host-transfer.js';
import { restride, segment, type View } from '../tensor/view.js';
import type { Configuration } from './options.js';
import { GROUP, holdNumbers } from './records.js';
import { BETA, expectSetting, GROUP_SETTINGS, type GroupSettings, type Setting } from './settings.js';

/** A state dict always restores `lr`, and these only if they were assigned. Otherwise the constructor's stand. */
const OVERRIDABLE = ['betas', 'eps', 'weightDecay', 'frozen'] as const;
type Field = keyof typeof GROUP.at;
const BIT = integersIn(0, 1);

function encode({ betas: [beta1, beta2], frozen, ...rest }: GroupSettings, frozenSteps = 0): number[] {
  return GROUP.encode({ ...rest, beta1, beta2, frozen: Number(frozen), frozenSteps });
}

export class GroupTable {
  readonly view: View;
  readonly #fields: Record<Field, View>[];
  readonly #assigned: View;
  readonly #constructed: readonly GroupSettings[];
  #current: GroupSettings[];
  #agreement: Agreement | undefined;

  constructor(configuration: Configuration, owner: Resources) {
    const { groups } = configuration;
    this.#constructed = groups;
    this.#current = groups.map((settings) => ({ ...settings }));
    const rows = groups.flatMap((settings) => encode(settings));
    this.view = holdNumbers(configuration, owner, [groups.length, GROUP.length], 'float64', rows);
    this.#fields = groups.map((_, group) => {
      const views = GROUP.fields.map((field) => [
        field,
        segment(this.view, group * GROUP.length + GROUP.at[field], []),
      ]);
      return Object.fromEntries(views) as Record<Field, View>;
    });
    const none = groups.flatMap(() => OVERRIDABLE.map(() => 0));
    this.#assigned = holdNumbers(configuration, owner, [groups.length, OVERRIDABLE.length], 'int32', none);
  }

  get length(): number {
    return this.#current.length;
  }

  get anyFrozen(): boolean {
    return this.#current.some(({ frozen }) => frozen);
  }

  /** Tells `agreement` of every setting, now and whenever one changes. */
  reportTo(agreement: Agreement | undefined): void {
    this.#agreement = agreement;
    for (const group of this.#current.keys()) for (const name of GROUP_SETTINGS) this.#report(group, name);
  }

  #report(group: number, name: Setting): void {
    this.#agreement?.set(`paramGroups[${group}].${name}`, this.#current[group][name]);
  }

  field(group: number, field: Field): View {
    return this.#fields[group][field];
  }

  get<Name extends Setting>(group: number, name: Name): GroupSettings[Name] {
    return this.#current[group][name];
  }

  set(op: string, group: number, name: Setting, given: unknown): void {
    refuseInCapture(op, WOULD_FREEZE);
    const value = expectSetting(op, name, given);
    this.view.storage.noteWrite();
    if (name === 'betas') {
      const [beta1, beta2] = value as GroupSettings['betas'];
      fill(op, this.field(group, 'beta1'), beta1);
      fill(op, this.field(group, 'beta2'), beta2);
    } else {
      fill(op, this.field(group, name), Number(value));
    }
    if (name !== 'lr') {
      this.#assigned.storage.noteWrite();
      fill(op, segment(this.#assigned, group * OVERRIDABLE.length + OVERRIDABLE.indexOf(name), []), 1);
    }
    (this.#current[group] as Record<Setting, unknown>)[name] = value;
    this.#report(group, name);
  }

  state(): [string, View][] {
    const { view, length } = this;
    const column = (field: Field) => restride(view, [length], [GROUP.length], GROUP.at[field]);
    return [
      ['lr', column('lr')],
      ['betas', restride(view, [length, 2], [GROUP.length, GROUP.at.beta2 - GROUP.at.beta1], GROUP.at.beta1)],
      ['eps', column('eps')],
      ['weight_decay', column('weightDecay')],
      ['frozen', column('frozen')],
      ['frozen_steps', column('frozenSteps')],
      ['assigned_settings', this.#assigned],
    ];
  }

  #takeSettings(reader: StateReader) {
    const { length } = this;
    const betas = reader.takeNumbers('betas', [length, 2], 'float', BETA);
    const [eps, decay] = ['eps', 'weight_decay'].map((key) => reader.takeNumbers(key, [length], 'float', NON_NEGATIVE));
    const frozen = reader.takeNumbers('frozen', [length], 'float', BIT);
    const assigned = reader.takeNumbers('assigned_settings', this.#assigned.shape, 'integer', BIT);
    const groups = this.#constructed.map((constructed, group): GroupSettings => {
      const saved = {
        betas: betas.slice(2 * group, 2 * group + 2),
        eps: eps[group],
        weightDecay: decay[group],
        frozen: frozen[group] === 1,
      };
      const restored = OVERRIDABLE.filter((_, i) => assigned[group * OVERRIDABLE.length + i] === 1);
      return { ...constructed, ...Object.fromEntries(restored.map((name) => [name, saved[name]])) };
    });
    return { groups, assigned };
  }

  /** Checks its part of a state dict, and returns what loads it. */
  prepareLoad(op: string, reader: StateReader, version: number, steps: number): () => void {
    const rates = reader.takeNumbers('lr', [this.length], 'float', NON_NEGATIVE);
    // Version 1 has no other settings, and no group of it has been frozen.
    const saved = version > 1 ? this.#takeSettings(reader) : undefined;
    const frozenSteps = saved && reader.takeNumbers('frozen_steps', [this.length], 'float', integersIn(0, steps));
    return () => {
      this.#current = (saved?.groups ?? this.#current).map((settings, group) => ({ ...settings, lr: rates[group] }));
      const rows = this.#current.flatMap((settings, group) => encode(settings, frozenSteps?.[group]));
      for (const { storage } of [this.view, this.#assigned]) storage.noteWrite();
      upload(op, this.view, new Float64Array(rows), 'float64');
      if (saved) upload(op, this.#assigned, new Float64Array(saved.assigned), 'float64');
      this.reportTo(this.#agreement);
    };
  }
}
