import { stat } from 'node:fs/promises';
import { setImmediate as nextTurn } from 'node:timers/promises';
import * as ws from 'warpstep';
import { assertInvalid, assertRejects, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest, gpuTest } from '../helpers/devices.mjs';
import { BUSY_ROUNDS, keepBusy } from '../helpers/work.mjs';

/** Has `stream` write BUSY_ROUNDS into a tensor of zeros, but not soon. */
function slowResultOn(stream) {
  const result = ws.zeros([1], { device: stream.device });
  ws.withStream(stream, () => ws.scope(() => result.copyFrom(keepBusy(stream.device))));
  return result;
}

deviceTest('withStream sets the current stream, nests, and restores it after an exception', (t, device) => {
  const [usual, outer, inner] = [ws.currentStream(device), new ws.Stream(device), new ws.Stream(device)];
  const current = () => [usual, outer, inner].indexOf(ws.currentStream(device));
  const seen = ws.withStream(outer, () => [current(), ws.withStream(inner, current), current()]);
  t.deepEqual([...seen, current()], [1, 2, 1, 0]);
  t.throws(() => ws.withStream(outer, () => JSON.parse('{')), { instanceOf: SyntaxError });
  t.is(current(), 0);
});

gpuTest('each device has a current stream of its own', (t, gpu) => {
  const onCpu = ws.withStream(new ws.Stream(gpu), () => ws.currentStream('cpu'));
  t.is(onCpu, ws.currentStream('cpu'));
});

deviceTest('withStream first waits for the current stream', async (t, device) => {
  const result = slowResultOn(ws.currentStream(device));
  const [reading] = ws.withStream(new ws.Stream(device), () => [result.item()]);
  t.is(await reading, BUSY_ROUNDS);
});

deviceTest('waiting for an event orders two streams, even if the event is disposed at once', async (t, device) => {
  const side = new ws.Stream(device);
  const result = slowResultOn(side);
  const event = side.record();
  ws.currentStream(device).wait(event);
  event.dispose();
  t.is(await result.item(), BUSY_ROUNDS);
});

deviceTest('a value passes along a chain of short-lived streams', async (t, device) => {
  const result = slowResultOn(ws.currentStream(device));
  let last = ws.currentStream(device).record();
  for (let link = 0; link < 40; link++) {
    const stream = new ws.Stream(device);
    stream.wait(last);
    ws.withStream(stream, () => ws.add(result, 1, { out: result }));
    last = stream.record();
    stream.dispose();
  }
  ws.currentStream(device).wait(last);
  t.is(await result.item(), BUSY_ROUNDS + 40);
});

gpuTest('a stream waits for an event of another device', async (t, gpu) => {
  for (const [slow, waiting] of [
    ['cpu', gpu],
    [gpu, 'cpu'],
  ]) {
    const [side, follower] = [new ws.Stream(slow), new ws.Stream(waiting)];
    const result = slowResultOn(side);
    follower.wait(side.record());
    await follower.synchronize();
    t.is(await result.item(), BUSY_ROUNDS, `${waiting} waits for ${slow}`);
  }
});

deviceTest('a stream’s synchronize waits for its work', async (t, device) => {
  const side = new ws.Stream(device);
  const result = slowResultOn(side);
  await side.synchronize();
  t.is(await result.item(), BUSY_ROUNDS);
});

deviceTest('the device’s synchronize waits for every stream, disposed ones too', async (t, device) => {
  for (const finish of [() => {}, (stream) => stream.dispose()]) {
    const side = new ws.Stream(device);
    const result = slowResultOn(side);
    finish(side);
    await ws.synchronize(device);
    t.is(await result.item(), BUSY_ROUNDS);
  }
});

deviceTest('times between events are positive and add up', async (t, device) => {
  const stream = ws.currentStream(device);
  const [first, second, third] = [0, 1, 2].map(() => {
    keepBusy(device).dispose();
    return stream.record();
  });
  const [early, late] = [await second.millisecondsSince(first), await third.millisecondsSince(second)];
  t.true(early > 0 && late > 0);
  const whole = await third.millisecondsSince(first);
  // CUDA reports float32 milliseconds, with a resolution of about a microsecond.
  t.true(Math.abs(early + late - whole) <= 0.005 + whole * 2 ** -22, `${early} + ${late} is not ${whole}`);
});

deviceTest('disposed streams and events are refused, but the default stream stays', async (t, device) => {
  const [stream, usual] = [new ws.Stream(device), ws.currentStream(device)];
  const [event, lost] = [stream.record(), stream.record()];
  for (const object of [stream, stream, lost, lost, usual]) object[Symbol.dispose]();
  for (const use of [
    () => stream.record(),
    () => stream.wait(event),
    () => stream.synchronize(),
    () => stream.handle,
    () => ws.withStream(stream, () => t.fail()),
    () => usual.wait(lost),
    () => event.millisecondsSince(lost),
  ]) {
    await assertRejects(t, use, 'ERR_DISPOSED', /has been disposed/);
  }
  usual.wait(event);
  t.is(await ws.full([], 1, { device }).item(), 1);
});

deviceTest('a stream that is disposed inside its own withStream refuses further work', (t, device) => {
  const [stream, x] = [new ws.Stream(device), ws.zeros([1], { device })];
  ws.withStream(stream, () => {
    stream.dispose();
    assertThrows(t, () => x.fill(1), 'ERR_DISPOSED', /^fill: the stream/);
  });
  t.deepEqual(x.readSync(), Float32Array.of(0));
});

deviceTest('bad arguments are named', (t, device) => {
  const stream = ws.currentStream(device);
  assertInvalid(t, () => new ws.Stream(0), /^Stream: expected device .*, got 0/);
  assertInvalid(t, () => stream.wait(stream), /^wait: expected event to be a StreamEvent/);
  assertInvalid(t, () => ws.withStream(device, () => {}), /^withStream: expected stream to be a Stream/);
  assertInvalid(t, () => new ws.StreamEvent(), /made by stream.record\(\)/);
});

deviceTest('the event loop and file I/O go on while reads wait for a busy device', async (t, device) => {
  const orderOfEvents = async (scale) => {
    const order = [];
    const result = keepBusy(device, { scale });
    // More waits than libuv has pool threads.
    const waits = Array.from({ length: 4 }, () => [result.read(), ws.synchronize(device)]).flat();
    const firstWait = Promise.race(waits).then(() => order.push('device'));
    await nextTurn();
    order.push('turn');
    await stat(new URL(import.meta.url));
    order.push('file');
    await Promise.all([firstWait, ...waits]);
    result.dispose();
    return order;
  };
  // A wait that blocks puts 'device' ahead of 'file' at any load; a host that merely stalled gets another try.
  let order;
  for (const scale of [1, 4, 16]) if (order?.at(-1) !== 'device') order = await orderOfEvents(scale);
  t.deepEqual(order, ['turn', 'file', 'device']);
});

deviceTest('a caller that runs far ahead of the device loses no work', async (t, device) => {
  const count = keepBusy(device);
  for (let step = 0; step < 5000; step++) ws.add(count, 1, { out: count });
  t.is(await count.item(), BUSY_ROUNDS + 5000);
});
