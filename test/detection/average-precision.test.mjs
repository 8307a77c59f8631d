import { averagePrecisions, meanOf } from '../../examples/detection/average-precision.mjs';
import test from '../helpers/test.mjs';

const boxAt = (x, width = 10) => [x, 0, x + width, 10];
const object = (x, more) => ({ box: boxAt(x), label: 0, ...more });
/** Detections at these places, with falling scores. */
const found = (...places) => places.map((x, rank) => ({ box: boxAt(x), label: 0, score: 1 / (rank + 1) }));
const scored = (detections, objects) => averagePrecisions([detections], [objects], 1)[0];
const NOWHERE = 500;

test('AP50 is 1 when the best detections find every object, and 0 with none', (t) => {
  t.is(scored(found(0, 20, NOWHERE), [object(0), object(20)]), 1);
  t.is(scored([], [object(0)]), 0);
});

test('a hit counts the best precision at its recall or a higher one, and a missed object counts 0', (t) => {
  // The hits' precisions are 1, 2/4 and 3/5, and the second is raised to the third's.
  const objects = [0, 20, 40, 60].map((x) => object(x));
  t.is(scored(found(0, NOWHERE, NOWHERE, 20, 40), objects), (0.6 + 0.6 + 1) / 4);
});

test('an IoU of 0.5 is a hit, and less is not', (t) => {
  const ofWidth = (width) => [{ box: boxAt(0, width), label: 0, score: 1 }];
  t.deepEqual(
    [5, 4.99].map((width) => scored(ofWidth(width), [object(0)])),
    [1, 0],
  );
});

test('a second detection of an object is wrong, even if it also covers another', (t) => {
  t.is(scored(found(0, 0, 20), [object(0), object(20)]), (2 / 3 + 1) / 2);
  t.is(scored(found(0, 0), [object(0), object(2)]), 0.5);
});

test('a difficult object counts neither way', (t) => {
  const objects = [object(0), object(20, { difficult: true })];
  t.deepEqual([scored(found(20, 20, 0), objects), scored(found(0), objects)], [1, 1]);
});

test('detections are ranked across images, and match only in their own image and class', (t) => {
  const detections = [
    [
      { box: boxAt(0), label: 0, score: 0.5 },
      { box: boxAt(0), label: 2, score: 1 },
    ],
    [
      { box: boxAt(0), label: 0, score: 0.9 },
      { box: boxAt(0), label: 1, score: 0.1 },
    ],
  ];
  const precisions = averagePrecisions(detections, [[object(0)], [object(0, { label: 1 })]], 3);
  t.deepEqual(precisions, [0.5, 1, undefined]);
  t.is(meanOf(precisions), 0.75);
});
