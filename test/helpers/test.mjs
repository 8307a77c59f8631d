// Late errors and the current stream belong to a device, so the tests of a file take turns. ava's own `serial` option
// would make the files take turns too.
import test from 'ava';

export default test.serial;
