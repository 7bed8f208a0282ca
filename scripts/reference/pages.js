// Lays the public names out as pages of Markdown, and finds what their comments lack.

/** @typedef {import('./declarations.js').Item} Item */

/**
 * A name goes on the page with the longest start of its file's path below lib/. The page lists its
 * functions and classes in the order of those starts.
 */
const PAGES = {
  save: {
    title: 'Saving',
    topics: '[Saving and restoring](../api.md) and [Durability](../durability.md)',
    sources: ['checkpoint/save', 'checkpoint/commit-future'],
  },
  restore: {
    title: 'Restoring and inspecting',
    topics: '[Saving and restoring](../api.md) and [Sources and handles](../sources.md)',
    sources: [
      'checkpoint/restore',
      'checkpoint/slices',
      'checkpoint/inspect',
      'checkpoint/',
      'tree/re',
      'tree/pattern',
    ],
  },
  tensors: {
    title: 'Tensors and trees',
    topics: '[Trees](../api.md#trees) and [Dtypes](../dtypes.md)',
    sources: ['tree/tensor', 'tree/', 'base/'],
  },
  manager: {
    title: 'Runs',
    topics: '[Managing a run](../manager.md) and [Recovery](../recovery.md)',
    sources: ['manager/manager', 'run/', 'manager/'],
  },
  convert: {
    title: 'Converting',
    topics: '[Other formats](../other-formats.md) and [Surgery](../surgery.md)',
    sources: ['convert/convert', 'convert/safetensors', 'tree/lazy-tensor', 'convert/'],
  },
  devices: {
    title: 'Devices',
    topics: '[Devices](../devices.md) and [CUDA](../cuda.md)',
    sources: [
      'devices/device.',
      'devices/mesh',
      'devices/placement',
      'devices/',
      'devices/cuda',
      'tree/sharded',
    ],
  },
  cluster: {
    title: 'Clusters',
    topics: '[Run on a cluster](../cluster.md) and [How a cluster works](../coordination.md)',
    sources: ['cluster/join', 'cluster/', 'checkpoint/process-group'],
  },
  stores: {
    title: 'Locations and object stores',
    topics: '[Object stores](../object-stores.md) and [Sources and handles](../sources.md)',
    sources: ['stores/', 'transport/', 'http/', 'storage/'],
  },
  engine: {
    title: 'Settings and errors',
    topics: '[Errors](../api.md#errors) and [Memory](../architecture.md#memory)',
    sources: ['engine/', 'base/error'],
  },
  frameworks: {
    title: 'Frameworks',
    topics: '[Frameworks](../frameworks.md)',
    sources: ['tree/adapters', 'adapters/'],
  },
  webgpu: { title: 'WebGPU', topics: '[WebGPU](../webgpu.md)', sources: ['webgpu/'] },
};

const NOTICE = '<!-- `npm run reference` writes this page from the comments in lib/. -->';

const isValue = ({ kind }) => kind === 'function' || kind === 'class';
const tagged = ({ tags }, name) => tags.filter(({ tag }) => tag === name).map(({ text }) => text);
const blocks = (...parts) => parts.flat(Infinity).filter(Boolean).join('\n\n');
const fenced = (language, code) => `\`\`\`${language}\n${code}\n\`\`\``;
const titleOf = ({ kind, name }) =>
  kind === 'function' ? `\`${name}\`` : `${kind[0].toUpperCase()}${kind.slice(1)} \`${name}\``;
const anchorOf = (title) =>
  title
    .toLowerCase()
    .replace(/[^\w -]/g, '')
    .replaceAll(' ', '-');

function table(header, rows) {
  const line = (cells) =>
    `| ${cells.map((cell) => cell.replace(/\s+/g, ' ').replaceAll('|', '\\|')).join(' | ')} |`;
  return rows.length > 0 && [header, header.map(() => '---'), ...rows].map(line).join('\n');
}

function placeOf({ name, file }) {
  const [place] = Object.entries(PAGES)
    .flatMap(([page, { sources }]) => sources.map((start, rank) => ({ page, start, rank })))
    .filter(({ start }) => file.startsWith(`lib/${start}`))
    .sort((a, b) => b.start.length - a.start.length);
  if (!place) throw new Error(`No page in scripts/reference/pages.js takes ${name}, of ${file}`);
  return place;
}

const usesOf = (item) => [
  ...item.uses,
  ...item.members.flatMap((member) => member.inheritedFrom ?? usesOf(member)),
];

export class Reference {
  /** @param {{ names: Item[], supporting: Map<string, Item> }} declarations */
  constructor({ names, supporting }) {
    const placed = names.map((item) => ({ ...item, ...placeOf(item) }));
    placed.sort(
      (a, b) => a.rank - b.rank || a.file.localeCompare(b.file, 'en') || a.position - b.position,
    );
    this.names = new Map(placed.map((item) => [item.name, item]));
    this.supporting = supporting;
  }

  /** Links to a public name or to a method, such as `CheckpointManager.open`. */
  link(path) {
    const [name, method] = path.split('.');
    const item = this.names.get(name);
    if (!item) throw new Error(`A comment links to ${path}, which is not public`);
    return `[\`${path}\`](${item.page}.md#${anchorOf(method ? path : titleOf(item))})`;
  }

  /** A comment names a page of the docs by its path from the package's root. */
  prose(text) {
    return text
      .replace(/\{@link\s+([\w.]+)\}/g, (_, path) => this.link(path))
      .replaceAll('](docs/', '](../');
  }

  /** An example is shown with the imports of the functions and classes that it calls. */
  example(code) {
    const imports = new Map();
    for (const { name, entry } of [...this.names.values()].filter(isValue))
      if (new RegExp(`(?<!\\w|[^.]\\.)${name}(\\(|\\.\\w+\\()|instanceof ${name}\\b`).test(code))
        imports.set(entry, [...(imports.get(entry) ?? []), name].sort());
    const lines = [...imports].map(([from, all]) => `import { ${all.join(', ')} } from '${from}';`);
    return fenced('js', lines.join('\n') + (code.startsWith('import ') ? '\n' : '\n\n') + code);
  }

  properties(members, noun) {
    const own = members.filter((it) => it.kind === 'property' && !it.inheritedFrom);
    const rows = own.map(({ name, code, description }) => [
      `\`${name}\``,
      this.names.has(code) ? this.link(code) : `\`${code}\``,
      this.prose(description),
    ]);
    const inherited = [...new Set(members.flatMap((it) => it.inheritedFrom ?? []))].map((owner) => {
      const some = members.filter(({ inheritedFrom }) => inheritedFrom === owner);
      const names = some.map(({ name }) => `\`${name}\``).join(', ');
      return `It ${noun === 'option' ? 'takes' : 'has'} these ${noun}s of ${this.link(owner)}: ${names}.`;
    });
    return [table([noun, 'type', 'description'], rows), inherited];
  }

  body(item) {
    const isCall = item.kind === 'function' || item.kind === 'method';
    const splitOff = (text) => /^`?([^\s`]*)`?\s*(.*)/s.exec(text).slice(1);
    const rowsOf = (tag) =>
      tagged(item, tag)
        .map(splitOff)
        .map(([word, rest]) => [`\`${word}\``, this.prose(rest)]);
    const shown = [item, ...item.members.filter(({ kind }) => kind === 'property')];
    const types = [...new Set(shown.flatMap(({ uses }) => uses))].filter(
      (name) =>
        this.names.has(name) && name !== item.name && !shown.some(({ code }) => code === name),
    );
    return [
      item.code && fenced('ts', item.code),
      this.prose(item.description),
      table(['parameter', 'description'], rowsOf('param')),
      this.properties(item.members, isCall || item.name.endsWith('Options') ? 'option' : 'member'),
      tagged(item, 'returns').map((text) => `Returns: ${this.prose(text)}`),
      types.length > 0 && `Types: ${types.map((name) => this.link(name)).join(', ')}.`,
      table(['error', 'when'], rowsOf('throws')),
      tagged(item, 'example').map((code) => this.example(code)),
    ];
  }

  section(item) {
    const users = [...this.names.values()].filter(
      (user) => !isValue(item) && user !== item && usesOf(user).includes(item.name),
    );
    const methods = item.members.filter((it) => it.kind === 'method' && !it.inheritedFrom);
    return [
      `## ${titleOf(item)}`,
      this.body(item),
      users.length > 0 && `Used by ${users.map(({ name }) => this.link(name)).join(', ')}.`,
      methods.map((method) => [
        `### \`${item.name}${method.name.startsWith('[') ? '' : '.'}${method.name}\``,
        this.body(method),
      ]),
    ];
  }

  /** The names of a page. A type follows the first function or class that uses it. */
  itemsOn(page) {
    const items = [...this.names.values()].filter((item) => item.page === page);
    const ordered = new Set();
    const add = (item) => {
      if (ordered.has(item)) return;
      ordered.add(item);
      for (const used of usesOf(item).map((name) => this.names.get(name)))
        if (used?.page === page && !isValue(used)) add(used);
    };
    for (const kind of ['function', 'class', 'interface', 'type'])
      for (const item of items)
        if (item.kind === kind || (kind === 'function' && tagged(item, 'example').length > 0))
          add(item);
    return [...ordered];
  }

  page(page) {
    const items = this.itemsOn(page);
    const supporting = [...new Set(items.flatMap(usesOf))]
      .flatMap((name) => this.supporting.get(name) ?? [])
      .map(({ name, description }) => [`\`${name}\``, this.prose(description)]);
    return blocks(
      `# ${PAGES[page].title}`,
      `This page is part of the [API reference](README.md). For the background, see ${PAGES[page].topics}.`,
      items
        .filter(isValue)
        .map(({ name }) => this.link(name))
        .join(' · '),
      items.map((item) => this.section(item)),
      supporting.length > 0 && [
        '## Supporting types',
        'The signatures above name these types, which are not exported.',
        table(['type', 'description'], supporting),
      ],
    );
  }

  index() {
    const summaryOf = ({ description }) => this.prose(description.split(/(?<=\.)\s/)[0]);
    return blocks(
      '# API reference',
      `These are all the public names, for \`import\` and for \`require\`. Each example is a whole program.
Every failure is a ${this.link('CheckpointError')}, and the tables of errors give its \`code\`. Any call
fails with \`INVALID_ARGUMENT\` for an argument of the wrong type or an unknown option. Start with
[Concepts](../concepts.md) if trees, steps and commits are new to you.`,
      Object.entries(PAGES).map(([page, { title }]) => {
        const items = this.itemsOn(page);
        const types = items.filter((item) => !isValue(item)).map(({ name }) => this.link(name));
        const rows = items
          .filter(isValue)
          .map((item) => [this.link(item.name), `\`${item.entry}\``, summaryOf(item)]);
        return [
          `## [${title}](${page}.md)`,
          table(['name', 'from', 'summary'], rows),
          types.length > 0 && `Types: ${types.join(', ')}.`,
        ];
      }),
    );
  }

  /** The text of each page, by the name of its file. */
  files() {
    const pages = Object.keys(PAGES).map((page) => [page, this.page(page)]);
    return new Map(
      [['README', this.index()], ...pages].map(([name, text]) => [
        `${name}.md`,
        `${NOTICE}\n\n${text}\n`,
      ]),
    );
  }

  /** One line for each description or example that is missing, and for each unknown error code. */
  gaps() {
    const codes = this.names.get('ErrorCode').code;
    const gapsOf = (item, path) => [
      ...[
        !item.description && 'has no description',
        item.entry && isValue(item) && tagged(item, 'example').length === 0 && 'has no @example',
        tagged(item, 'throws').some(
          (text) => !codes.includes(`'${/^`(\w+)` /.exec(text)?.[1]}'`),
        ) && 'has a @throws that does not begin with an error code in backticks',
      ]
        .filter(Boolean)
        .map((gap) => `${item.file}: ${path} ${gap}`),
      ...item.members
        .filter(({ inheritedFrom }) => !inheritedFrom)
        .flatMap((member) => gapsOf(member, `${path}.${member.name}`)),
    ];
    return [...this.names.values(), ...this.supporting.values()].flatMap((item) =>
      gapsOf(item, item.name),
    );
  }
}
