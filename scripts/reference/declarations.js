// Reads the public names from the built declarations, with the compiler's own API.
import { readFileSync } from 'node:fs';
import { relative, resolve } from 'node:path';
import { ModifierFlags, SyntaxKind } from 'typescript/ast';
import { API, SymbolFlags } from 'typescript/sync';

/**
 * @typedef {object} Item A public name, a member of one, or a type that only signatures name.
 * @property {string} name
 * @property {'function' | 'class' | 'interface' | 'type' | 'method' | 'property'} kind
 * @property {string} file Its source, such as `lib/checkpoint/save.ts`.
 * @property {number} position Its place in that file.
 * @property {string} code Its signatures or its definition; for a property, its type.
 * @property {string} description
 * @property {{ tag: string, text: string }[]} tags
 * @property {string[]} uses The package's types that `code` names.
 * @property {Item[]} members For a function, its options, unless they have an exported type.
 * @property {string} [entry] What a program imports it from.
 * @property {string} [inheritedFrom] The exported type that declares this member.
 */

const KINDS = {
  [SyntaxKind.FunctionDeclaration]: 'function',
  [SyntaxKind.ClassDeclaration]: 'class',
  [SyntaxKind.InterfaceDeclaration]: 'interface',
  [SyntaxKind.TypeAliasDeclaration]: 'type',
  [SyntaxKind.Constructor]: 'method',
  [SyntaxKind.MethodDeclaration]: 'method',
  [SyntaxKind.MethodSignature]: 'method',
};
const LINE_WIDTH = 100;

const fileOf = (node) =>
  relative('dist', node.getSourceFile().fileName)
    .replaceAll('\\', '/')
    .replace(/d\.ts$/, 'ts');
const isOurs = (node) => fileOf(node).startsWith('lib/');
const nodesOf = (symbol) => symbol.declarations.map((handle) => handle.resolve());
const isTypeExport = (node) => node.isTypeOnly || node.parent.parent?.isTypeOnly;
const isVisible = (node) =>
  !(node.modifierFlags & (ModifierFlags.Private | ModifierFlags.Protected)) &&
  node.name?.kind !== SyntaxKind.PrivateIdentifier;

/** A node's text on one line, without comments and the keywords that tell a caller nothing. */
const textOf = (node) =>
  node
    .getText()
    .replace(/\/\*\*.*?\*\//gs, '')
    .replace(/\s+/g, ' ')
    .replace(/^(export )?(declare )?|(?<=[{;] )readonly |;(?= }|$)/g, '');

function signatureOf(node) {
  const line = textOf(node);
  if (line.length <= LINE_WIDTH || !node.parameters?.length) return line;
  const parameters = [...node.parameters].map(textOf);
  const broken = parameters.map((text) => `\n  ${text}${text.startsWith('...') ? '' : ','}`);
  return line.replace(`(${parameters.join(', ')})`, () => `(${broken.join('')}\n)`);
}

/** The comments of all overloads count as one. */
function commentOf(nodes) {
  const [descriptions, tags] = [[], []];
  for (const node of nodes) {
    const text = (node.jsDoc?.at(-1)?.getText() ?? '').slice(3, -2).replace(/^ *\* ?/gm, '');
    const [description, ...parts] = text.trim().split(/^@(param|returns|throws|example|opaque)\b/m);
    descriptions.push(description.trim());
    for (let i = 0; i < parts.length; i += 2)
      tags.push({ tag: parts[i], text: parts[i + 1].trim() });
  }
  return { description: descriptions.filter(Boolean).join('\n\n'), tags };
}

class Reader {
  /** The types that are named but not exported, by name. @type {Map<string, Item>} */
  supporting = new Map();

  constructor(checker, entries) {
    this.checker = checker;
    this.exported = new Map(
      entries.flatMap(({ entry, file }) =>
        checker
          .getExportsOfModule(checker.getSymbolOfSourceFile(file))
          .map((alias) => [alias.name, { entry, alias }]),
      ),
    );
  }

  targetOf(symbol) {
    return symbol.flags & SymbolFlags.Alias ? this.checker.getAliasedSymbol(symbol) : symbol;
  }

  /** @returns {Item} */
  item(name, nodes, code = '', shown = []) {
    const [node] = nodes;
    return {
      name,
      kind: KINDS[node.kind] ?? 'property',
      file: fileOf(node),
      position: node.pos,
      code,
      ...commentOf(nodes),
      uses: [...new Set(shown.flatMap((part) => this.typesIn(part)))],
      members: [],
    };
  }

  typesIn(node) {
    const names = [];
    if (node.kind === SyntaxKind.TypeReference) {
      const symbol = this.targetOf(this.checker.getSymbolAtLocation(node.typeName));
      const [declaration] = nodesOf(symbol);
      if (declaration.kind in KINDS && isOurs(declaration)) {
        names.push(symbol.name);
        if (!this.exported.has(symbol.name))
          this.supporting.set(symbol.name, this.item(symbol.name, [declaration]));
      }
    }
    node.forEachChild((child) => void names.push(...this.typesIn(child)));
    return names;
  }

  callable(name, nodes) {
    const item = this.item(name, nodes, nodes.map(signatureOf).join('\n'), nodes);
    const options = nodes
      .flatMap((node) => [...node.parameters])
      .findLast((parameter) => parameter.name.getText() === 'options')?.type;
    if (options && !this.exported.has(options.typeName?.getText()))
      item.members = this.membersOf(this.checker.getTypeFromTypeNode(options));
    return item;
  }

  member(nodes, owner) {
    const [node] = nodes;
    const name = node.name?.getText() ?? 'constructor';
    const declarer = node.parent.name?.getText();
    if (declarer !== owner && this.exported.has(declarer))
      return { ...this.item(name, nodes), inheritedFrom: declarer };
    if (KINDS[node.kind] === 'method') return this.callable(name, nodes);
    const mark = node.postfixToken?.kind === SyntaxKind.QuestionToken ? '?' : '';
    return this.item(name + mark, nodes, textOf(node.type ?? node.initializer), [node]);
  }

  membersOf(type, owner) {
    return this.checker
      .getPropertiesOfType(type)
      .map((symbol) => nodesOf(symbol).filter((node) => isOurs(node) && isVisible(node)))
      .filter((nodes) => nodes.length > 0)
      .map((nodes) => this.member(nodes, owner));
  }

  alias(name, nodes, type) {
    const [node] = nodes;
    const literals = type.isUnionType() ? type.getTypes().map(({ value }) => value) : [];
    if (literals.length > 0 && literals.every((value) => typeof value === 'string')) {
      const union = literals.map((value) => `'${value}'`).join(' | ');
      return this.item(name, nodes, `type ${name} = ${union}`);
    }
    // A type that is computed from its argument says more in words than in its definition.
    if ([SyntaxKind.ConditionalType, SyntaxKind.IndexedAccessType].includes(node.type.kind))
      return this.item(name, nodes, `${textOf(node).split(' = ')[0]} = …`);
    return this.item(name, nodes, textOf(node), nodes);
  }

  publicName(alias) {
    const [{ name }, symbol] = [alias, this.targetOf(alias)];
    const nodes = nodesOf(symbol);
    const [node] = nodes;
    if (!(node.kind in KINDS)) throw new Error(`The reference has no form for the export ${name}`);
    if (node.kind === SyntaxKind.FunctionDeclaration) return this.callable(name, nodes);
    const type = this.checker.getDeclaredTypeOfSymbol(symbol);
    if (KINDS[node.kind] === 'type' && node.type.kind !== SyntaxKind.IntersectionType)
      return this.alias(name, nodes, type);
    const item = this.item(name, nodes);
    // An opaque type stands for an object of another library, which documents its members.
    if (item.tags.some(({ tag }) => tag === 'opaque')) return item;
    // To a caller, a class that is exported only as a type is an interface.
    if (item.kind === 'class' && nodesOf(alias).some(isTypeExport)) item.kind = 'interface';
    const makers = [...(node.members ?? [])]
      .filter((it) => it.kind === SyntaxKind.Constructor || it.modifierFlags & ModifierFlags.Static)
      .filter(isVisible)
      .map((maker) => this.member([maker], name));
    return { ...item, members: [...makers, ...this.membersOf(type, name)] };
  }
}

/**
 * Reads every entry point of package.json in the working directory.
 * @returns {{ names: Item[], supporting: Map<string, Item> }}
 */
export function readDeclarations() {
  const manifest = JSON.parse(readFileSync('package.json', 'utf8'));
  const entries = Object.entries(manifest.exports)
    .filter(([, { types }]) => types)
    .map(([path, { types }]) => ({ entry: manifest.name + path.slice(1), file: resolve(types) }));
  const api = new API({ cwd: process.cwd() });
  try {
    const files = entries.map(({ file }) => file);
    const program = api.createProgram(files, api.parseConfigFile('tsconfig.json').options);
    const reader = new Reader(program.getProject().checker, entries);
    const names = [...reader.exported.values()].map(({ entry, alias }) => ({
      ...reader.publicName(alias),
      entry,
    }));
    return { names, supporting: reader.supporting };
  } finally {
    api.close();
  }
}
