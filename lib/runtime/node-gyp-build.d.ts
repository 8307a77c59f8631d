declare module 'node-gyp-build' {
  const load: { (directory: string): unknown; resolve(directory: string): string };
  export = load;
}
