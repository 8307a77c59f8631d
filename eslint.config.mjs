import js from '@eslint/js';
import { defineConfig, globalIgnores } from 'eslint/config';
import globals from 'globals';
import tseslint from 'typescript-eslint';

export default defineConfig(
  globalIgnores([
    'build/',
    'dist/',
    'prebuilds/',
    '.*/',
    '{bench,examples,scripts/compute-sanitizer,scripts/parity}/**/*.mjs',
  ]),
  js.configs.recommended,
  { languageOptions: { globals: globals.nodeBuiltin } },
  { files: ['**/*.cjs'], languageOptions: { globals: globals.node } },
  {
    files: ['lib/**/*.ts', 'binding.d.ts', 'binding/*.d.ts', '{bench,examples,scripts}/**/*.mts'],
    extends: [tseslint.configs.strictTypeChecked],
    languageOptions: { parserOptions: { project: 'tsconfig.check.json', tsconfigRootDir: import.meta.dirname } },
    rules: {
      // `this: void` is how unbound-method is told that a method may be passed around.
      '@typescript-eslint/no-invalid-void-type': ['error', { allowAsThisParameter: true }],
      // A constructor checks `arguments`, since a rest parameter would show in its type.
      'prefer-rest-params': 'off',
      '@typescript-eslint/restrict-template-expressions': ['error', { allowNumber: true }],
    },
  },
  {
    files: ['test/**/*.mjs'],
    ignores: ['test/helpers/test.mjs', 'test/package/{project,*.check}.mjs'],
    rules: { 'no-restricted-imports': ['error', { name: 'ava', message: 'Import test/helpers/test.mjs instead.' }] },
  },
  // These are type-checked against the packed package, by test/package.
  { files: ['test/**/*.{ts,mts,cts}'], extends: [tseslint.configs.strict] },
);
