// What the package offers, for tests that must cover all of it.

/** Names that Node adds when `import` loads CommonJS. */
const INTEROP = ['default', '__esModule', 'module.exports'];

export const exportsOf = (namespace) => Object.keys(namespace).filter((name) => !INTEROP.includes(name));

export function methodsOf(owner) {
  return Object.entries(Object.getOwnPropertyDescriptors(owner))
    .filter(([name, { value }]) => typeof value === 'function' && name !== 'constructor')
    .map(([name]) => name);
}
