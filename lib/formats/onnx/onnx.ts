import { limits } from '../../base/limits.js';
import { describe } from '../../base/text.js';
import { tooManyNodes } from '../../tree/container.js';
import type { Catalog } from '../catalog.js';
import { Cursor } from '../cursor.js';
import { type Files, type FoundFile, type Span, wholeOf } from '../files.js';
import { malformed } from '../json.js';
import { checkNoPlaceholders, findShards } from '../shards.js';
import { hasSizeOfPointer, isPointer } from '../sniff.js';
import { type Parsed, tooDeep } from '../stored-tree.js';
import { type Field, MessageReader } from './protobuf.js';
import { addTensor, locationOf, readEntry, readTensor, type TensorMessage } from './tensor.js';

// The fields of ONNX's messages, as onnx.proto numbers them.
const MODEL = { graph: 7, opsetImport: 8, metadataProps: 14 };
const MODEL_NOTES: Readonly<Record<number, string>> = {
  1: 'ir_version',
  2: 'producer_name',
  3: 'producer_version',
  4: 'domain',
  5: 'model_version',
  6: 'doc_string',
};
const GRAPH = { node: 1, initializer: 5, sparseInitializer: 15 };
const NODE = { attribute: 5 };
const ATTRIBUTE = { graph: 6, graphs: 11 };
const SPARSE = { values: 1, indices: 2, dims: 3 };

/** A sparse initializer has `indices` and `dims`, and its name in its values. */
interface Initializer {
  readonly values: TensorMessage;
  readonly indices?: TensorMessage;
  readonly dims?: number[];
  /** Which graph has it: 0 for the main one, and the others in the order of the file. */
  readonly graph: number;
}

class ModelReader {
  readonly initializers: Initializer[] = [];
  readonly #files: Files;
  readonly #reader: MessageReader;
  #graphs = 0;

  constructor(files: Files, file: FoundFile) {
    this.#files = files;
    this.#reader = new MessageReader(new Cursor(files, file));
  }

  /** Gives the model's notes. */
  async read(file: FoundFile): Promise<Record<string, unknown>> {
    const reader = this.#reader;
    const notes: Record<string, unknown> = {};
    const [opsets, properties] = [new Map<string, number>(), new Map<string, string>()];
    await reader.forEachField(wholeOf(file), async (field) => {
      const { number, wire, value, span } = field;
      if (MODEL_NOTES[number])
        notes[MODEL_NOTES[number]] = wire === 'varint' ? value : await reader.text(field);
      else if (wire !== 'delimited') return;
      else if (number === MODEL.graph) await this.#graph(span, 0);
      else if (number === MODEL.metadataProps) properties.set(...(await readEntry(reader, field)));
      else if (number === MODEL.opsetImport) {
        let [domain, version] = ['', 0];
        await reader.forEachField(span, async (inner) => {
          if (inner.number === 1) domain = await reader.text(inner);
          if (inner.number === 2) version = inner.value;
        });
        opsets.set(domain || 'ai.onnx', version);
      }
    });
    if (this.#graphs === 0)
      throw malformed(file.name, 'it has no graph, or is cut short before it');
    return { ...notes, opset_import: opsets, metadata_props: properties };
  }

  /** The branches of an `If` and the body of a `Loop` are graphs too, with initializers of their own. */
  #graph(span: Span, depth: number): Promise<void> {
    if (depth === limits.depth) throw tooDeep();
    const graph = this.#graphs++;
    const within = (outer: Span, numbers: number[], visit: (inner: Span) => unknown) =>
      this.#reader.forEachField(
        outer,
        (field) =>
          field.wire === 'delimited' && numbers.includes(field.number) && visit(field.span),
      );
    return this.#reader.forEachField(span, (field) => {
      if (field.wire !== 'delimited') return undefined;
      if (field.number === GRAPH.node) {
        return within(field.span, [NODE.attribute], (attribute) =>
          within(attribute, [ATTRIBUTE.graph, ATTRIBUTE.graphs], (inner) =>
            this.#graph(inner, depth + 1),
          ),
        );
      }
      const isTensor =
        field.number === GRAPH.initializer || field.number === GRAPH.sparseInitializer;
      return isTensor ? this.#initializer(field, graph) : undefined;
    });
  }

  async #initializer(field: Field, graph: number): Promise<void> {
    if (this.initializers.length === limits.nodes) throw tooManyNodes();
    const tensor = (one: Field) => readTensor(this.#files, this.#reader, one);
    if (field.number === GRAPH.initializer) {
      this.initializers.push({ values: await tensor(field), graph });
      return;
    }
    let values: TensorMessage | undefined;
    let indices: TensorMessage | undefined;
    const dims: number[] = [];
    await this.#reader.forEachField(field.span, async (inner) => {
      if (inner.number === SPARSE.values) values = await tensor(inner);
      if (inner.number === SPARSE.indices) indices = await tensor(inner);
      if (inner.number === SPARSE.dims && dims.length < limits.rank)
        dims.push(...(await this.#reader.varints(inner, limits.rank)));
    });
    if (!values || !indices)
      throw malformed(field.span.file.name, 'a sparse initializer lacks its values or indices');
    this.initializers.push({ values, indices, dims, graph });
  }
}

async function findExternalFiles(
  files: Files,
  model: FoundFile,
  tensors: readonly TensorMessage[],
): Promise<Map<string, FoundFile>> {
  const names = [...new Set(tensors.filter(({ isExternal }) => isExternal).map(locationOf))];
  const found = await findShards(files, model, names);
  return new Map(names.map((name, i) => [name, found[i]]));
}

/** The initializers of an ONNX model, by name. */
export async function readOnnx(files: Files, file: FoundFile, catalog: Catalog): Promise<Parsed> {
  const reader = new ModelReader(files, file);
  const metadata = await reader.read(file);
  const initializers = reader.initializers.toSorted((a, b) => a.graph - b.graph);
  const external = await findExternalFiles(
    files,
    file,
    initializers.flatMap(({ values, indices }) => (indices ? [values, indices] : values)),
  );
  const add = (tensor: TensorMessage): unknown =>
    addTensor(
      file,
      tensor,
      tensor.isExternal ? external.get(locationOf(tensor)) : undefined,
      catalog,
    );

  const tree = new Map<string, unknown>();
  for (const { values, indices, dims, graph } of initializers) {
    // Two branches may each have an initializer of one name.
    const name = graph > 0 && tree.has(values.name) ? `${values.name}#${graph}` : values.name;
    if (tree.has(name)) throw malformed(file.name, `it holds ${describe(name)} twice`);
    tree.set(name, indices ? { values: add(values), indices: add(indices), dims } : add(values));
  }
  // External data is bare bytes, which may by chance begin like a web page, though not like a pointer.
  const dataFiles = [...external.values()];
  if (catalog.damage.length > 0) await checkNoPlaceholders(files, dataFiles);
  else await checkNoPlaceholders(files, dataFiles.filter(hasSizeOfPointer), isPointer);
  catalog.countFile(file);
  return { format: 'onnx', tree, metadata };
}
