/**
 * Promise.all over `items.map(start)`. If `start` throws, the promises before it may still reject, and unhandled they
 * would end the process.
 */
export function startAll<Item, Result>(
  items: Iterable<Item>,
  start: (item: Item) => Promise<Result>,
): Promise<Result[]> {
  const started: Promise<Result>[] = [];
  try {
    for (const item of items) started.push(start(item));
  } catch (error) {
    void Promise.allSettled(started);
    throw error;
  }
  return Promise.all(started);
}
