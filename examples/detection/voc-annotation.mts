// Parses one Pascal VOC annotation.
/* eslint-disable @typescript-eslint/no-deprecated -- what replaces htmlEntities and XMLValidator is in other packages */
import { XMLParser, XMLValidator } from 'fast-xml-parser';
import type { Box } from './dataset.mjs';

export interface Annotation {
  /** The width and height of the image that the boxes were drawn on, if it says. */
  size?: [number, number];
  objects: { name: string; box: Box; difficult: boolean }[];
}

type Element = Partial<Record<string, unknown>>;

const DECIMAL = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
const FLAGS = new Map(Object.entries({ '': false, 0: false, false: false, unspecified: false, 1: true, true: true }));

const parser = new XMLParser({ parseTagValue: false, htmlEntities: true, isArray: (tag) => tag === 'object' });

const shown = (value: unknown) => (value === undefined ? 'none' : JSON.stringify(value));

function numberIn(parent: unknown, tag: string, where: string): number {
  const text = (parent as Element | undefined)?.[tag];
  if (typeof text !== 'string' || !DECIMAL.test(text))
    throw new Error(`expected one <${tag}> in ${where}, holding a number such as 12 or 12.5, got ${shown(text)}`);
  return Number(text);
}

function parseObject({ name, bndbox, difficult = '' }: Element, index: number): Annotation['objects'][number] {
  const where = `object ${index + 1}`;
  if (typeof name !== 'string' || name === '') throw new Error(`expected one <name> in ${where}, got ${shown(name)}`);
  const flag = typeof difficult === 'string' ? FLAGS.get(difficult.toLowerCase()) : undefined;
  if (flag === undefined) throw new Error(`expected <difficult> in ${where} to be 0 or 1, got ${shown(difficult)}`);
  const [x1, y1, x2, y2] = ['xmin', 'ymin', 'xmax', 'ymax'].map((tag) =>
    numberIn(bndbox, tag, `the <bndbox> of ${where}`),
  );
  // Some tools write the corners in the order in which they were dragged.
  const box: Box = [Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)];
  return { name: name.normalize(), box, difficult: flag };
}

export function parseAnnotation(xml: string): Annotation {
  // The parser alone would read a cut file as far as it goes.
  const check = XMLValidator.validate(xml);
  if (check !== true) throw new Error(`it is not well-formed XML, at line ${check.err.line}: ${check.err.msg}`);
  const { annotation } = parser.parse(xml) as Element;
  if (annotation === undefined || Array.isArray(annotation)) throw new Error('expected one <annotation> at the top');
  const { size, object = [] } = annotation as { size?: Element; object?: Element[] };
  // Tools that could not read the image leave the size out, or write zeros.
  const [width, height] = ['width', 'height'].map((tag) => (size?.[tag] ? numberIn(size, tag, '<size>') : 0));
  return { size: width > 0 && height > 0 ? [width, height] : undefined, objects: object.map(parseObject) };
}
