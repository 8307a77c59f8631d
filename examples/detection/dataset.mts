/** x1, y1, x2 and y2 in pixels, from the top left corner. */
export type Box = [number, number, number, number];

export interface LabelledBox {
  box: Box;
  /** An index into the data set's classes. */
  label: number;
  /** Finding it earns nothing, and missing it costs nothing. */
  difficult?: boolean;
}

export interface Sample {
  width: number;
  height: number;
  objects: LabelledBox[];
  /** Rows of RGB bytes. */
  pixels(): Promise<Uint8Array>;
}

export interface Dataset {
  classes: string[];
  training: Sample[];
  validation: Sample[];
}

export function iou(a: Box, b: Box): number {
  const area = ([x1, y1, x2, y2]: Box) => Math.max(0, x2 - x1) * Math.max(0, y2 - y1);
  const shared = area([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])]);
  return shared === 0 ? 0 : shared / (area(a) + area(b) - shared);
}

export function clipped(box: Box, { width, height }: { width: number; height: number }): Box {
  return box.map((value, i) => Math.min(Math.max(value, 0), i % 2 ? height : width)) as Box;
}
