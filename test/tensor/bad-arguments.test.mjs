// Each message names the op, the argument, what was expected and what came.
import * as ws from 'warpstep';
import { assertInvalid, assertRejects, assertThrows } from '../helpers/assertions.mjs';
import { deviceTest } from '../helpers/devices.mjs';
import { bytesLeftBy } from '../helpers/work.mjs';
import test from '../helpers/test.mjs';

deviceTest('making a tensor refuses bad arguments and allocates nothing', (t, device) => {
  const cyclic = [];
  cyclic.push(cyclic);
  for (const [make, message] of [
    [() => ws.tensor([[1, 2], [3]], { device }), /^tensor: expected every row .* length 2, got \[3\]/],
    [() => ws.tensor([1, '2'], { device }), /^tensor: expected data to be .*, got '2'/],
    [() => ws.tensor(Array(2), { device }), /got undefined/],
    [() => ws.tensor(null, { device }), /got null/],
    [() => ws.tensor(cyclic, { device }), /at most 8 dims/],
    [() => ws.tensor([2n ** 63n], { device }), /fits int64, got 9223372036854775808n/],
    [() => ws.tensor([1, 2, 3], { shape: [2, 2], device }), /shape to be of 3 elements.*, got \[2, 2\]/],
    [() => ws.tensor([1, 2, 3], { dtype: 'complex64', device }), /re\/im pairs, got \[3\]/],
    [() => ws.zeros([2], { dtype: 'float', device }), /^zeros: expected dtype to be one of 'float64'.*, got 'float'/],
    [() => ws.zeros([2], { dtpye: 'int8', device }), /^zeros: unknown option 'dtpye'.*one of dtype, device/],
    [() => ws.zeros([2], { device: 'gpu' }), /^zeros: expected device to be .*, got 'gpu'/],
    [() => ws.zeros([2], { pinned: 1, device }), /pinned to be true or false, got 1/],
    [() => ws.zeros([2], 'float16'), /options to be an object, got 'float16'/],
    [() => ws.empty(3, { device }), /^empty: expected shape to be an array.*, got 3/],
    [() => ws.empty([-1], { device }), /at least 0, got \[-1\]/],
    [() => ws.empty([1.5], { device }), /integers.*got \[1.5\]/],
    [() => ws.empty(Array(9).fill(1), { device }), /up to 8 integers/],
    [() => ws.empty([2 ** 40, 2 ** 40], { device }), /fewer than 2\^53 elements/],
    [() => ws.full([2], '1', { device }), /^full: expected value to be a number, got '1'/],
    [() => ws.randn([2], { dtype: 'int32', device }), /^randn: expected dtype .*, got 'int32'/],
    [() => ws.randn([2], { seed: 0.5, device }), /seed to be an integer, got 0.5/],
    [() => ws.randn([2], { std: -1, device }), /std to be .* at least 0, got -1/],
    [() => ws.fromBytes(new Uint8Array(7), { dtype: 'float32', shape: [2], device }), /^fromBytes: .* be 8.*, got 7/],
    [() => ws.fromBytes([0], { dtype: 'uint8', shape: [1], device }), /bytes to be a typed array/],
    [() => ws.fromBytes(new Uint8Array(1), { shape: [1], device }), /dtype .*, got undefined/],
    [() => new ws.Tensor(), /made by tensor\(\)/],
  ]) {
    const left = bytesLeftBy(device, () => assertInvalid(t, make, message));
    t.is(left, 0, String(make));
  }
});

deviceTest('methods refuse bad arguments and change nothing', async (t, device) => {
  const x = ws.tensor([1, 2, 3, 4, 5, 6], { shape: [2, 3], device });
  for (const [call, message] of [
    [() => x.reshape([4]), /^reshape: expected shape to be of 6 elements.*, got \[4\]/],
    [() => x.reshape([-1, -1]), /at most one -1/],
    [() => x.reshape([-1, 0]), /of 6 elements/],
    [() => x.permute([0, 0]), /^permute: .*2 dims once, got \[0, 0\]/],
    [() => x.permute([0]), /2 dims once, got \[0\]/],
    [() => x.transpose(0, 2), /^transpose: expected dim1 .* 2 dims, got 2/],
    [() => x.slice(-3, 0), /^slice: expected dim .*, got -3/],
    [() => x.slice(0, 0.5), /start to be an integer, got 0.5/],
    [() => x.slice(0, 0, 2, 0), /step to be an integer of at least 1, got 0/],
    [() => x.expand([4, 3]), /^expand: .*broadcasts to \[4, 3\], got \[2, 3\]/],
    [() => x.copyFrom([1]), /^copyFrom: expected source to be a Tensor, got \[1\]/],
    [() => x.fill(1n), /^fill: expected value to be a number, got 1n/],
    [() => x.write([1, 2]), /^write: expected data to have shape \[2, 3\] or length 6, got shape \[2\]/],
    [() => x.write(Array(3).fill([0, 0])), /got shape \[3, 2\]/],
    [() => x.write([0, 0, 0, 0, 0, {}]), /^write: expected data/],
    [() => x.to({ type: 'int8' }), /^to: unknown option 'type'/],
    [() => x.readSync('float16'), /^readSync: expected as to be one of .*, got 'float16'/],
  ]) {
    assertInvalid(t, call, message);
  }
  await assertRejects(t, () => x.item(), 'ERR_INVALID_ARGUMENT', /^item: .*one real element.*\[2, 3\]/);
  t.deepEqual(await x.read(), Float32Array.of(1, 2, 3, 4, 5, 6));
});

test('a GPU that is not there is reported with the reason', (t) => {
  const reason = /^zeros: cuda:999 is unavailable: .*(driver|GPU|CUDA)/;
  assertThrows(t, () => ws.zeros([1], { device: 'cuda:999' }), 'ERR_DEVICE_UNAVAILABLE', reason);
});
