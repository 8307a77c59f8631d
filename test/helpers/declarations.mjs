// The public API as the built declarations give it, without what is marked @internal.
import { fileURLToPath } from 'node:url';
import ts from 'typescript';

const ENTRIES = { warpstep: '../../dist/index.d.ts', 'warpstep/nn': '../../dist/nn/index.d.ts' };
const pathOf = (entry) => fileURLToPath(new URL(ENTRIES[entry], import.meta.url));

const program = ts.createProgram(Object.keys(ENTRIES).map(pathOf), {
  module: ts.ModuleKind.Node16,
  noLib: true,
  types: [],
});
const checker = program.getTypeChecker();

const isHidden = (declaration) =>
  declaration && ts.getCombinedModifierFlags(declaration) & ts.ModifierFlags.NonPublicAccessibilityModifier;

function mostArguments(signature) {
  const last = signature.parameters.at(-1);
  if (!last?.valueDeclaration?.dotDotDotToken) return signature.parameters.length;
  const rest = checker.getTypeOfSymbol(last);
  return checker.isTupleType(rest) ? signature.parameters.length - 1 + rest.target.fixedLength : Infinity;
}

/** Undefined if there is no public signature. */
function arityOf(signatures) {
  const visible = signatures.filter(({ declaration }) => !isHidden(declaration));
  return visible.length > 0 ? Math.max(...visible.map(mostArguments)) : undefined;
}

const membersOf = (type) =>
  type
    .getProperties()
    .filter(
      ({ name, valueDeclaration }) =>
        /^\w+$/.test(name) && !/^(__|prototype$)/.test(name) && !isHidden(valueDeclaration),
    )
    .map((member) => ({ name: member.name, arity: arityOf(checker.getTypeOfSymbol(member).getCallSignatures()) }));

/** Each exported value: { name, arity }, and for a class also its `statics` and `members`. A property has no arity. */
export function declaredIn(entry) {
  const exports = checker.getExportsOfModule(checker.getSymbolAtLocation(program.getSourceFile(pathOf(entry))));
  return exports.flatMap((exported) => {
    const symbol = exported.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(exported) : exported;
    if (!(symbol.flags & ts.SymbolFlags.Value)) return [];
    const [{ name }, type] = [exported, checker.getTypeOfSymbol(symbol)];
    if (!(symbol.flags & ts.SymbolFlags.Class)) return { name, arity: arityOf(type.getCallSignatures()) };
    const members = membersOf(checker.getDeclaredTypeOfSymbol(symbol));
    return { name, arity: arityOf(type.getConstructSignatures()), statics: membersOf(type), members };
  });
}
