// Finds the tensors in an ONNX model, wherever onnx.proto lets them lie.

import { limits } from '../base/options.js';
import { type Files, type Span, wholeOf } from '../format/files.js';
import { malformed } from '../format/json.js';
import { tooDeep } from '../format/stored-tree.js';
import type { Cursor } from './cursor.js';
import {
  readAttributeData,
  readEntry,
  readSparse,
  readTensor,
  type SparseMessage,
  type TensorMessage,
} from './onnx-tensor.js';
import { type Field, MessageReader } from './protobuf.js';

// The fields of ONNX's messages, as onnx.proto numbers them. The `other` ones hold no tensors.
const MODEL = {
  graph: 7,
  opsetImport: 8,
  metadataProps: 14,
  training: 20,
  function: 25,
  other: [26],
};
const MODEL_NOTES: Readonly<Record<number, string>> = {
  1: 'ir_version',
  2: 'producer_name',
  3: 'producer_version',
  4: 'domain',
  5: 'model_version',
  6: 'doc_string',
};
const TRAINING = { initialization: 1, algorithm: 2, other: [3, 4] };
const FUNCTION = {
  name: 1,
  node: 7,
  domain: 10,
  attribute: 11,
  overload: 13,
  other: [4, 5, 6, 8, 9, 12, 14],
};
const GRAPH = {
  node: 1,
  initializer: 5,
  sparseInitializer: 15,
  other: [2, 10, 11, 12, 13, 14, 16],
};
const NODE = { output: 2, name: 3, opType: 4, attribute: 5, domain: 7, other: [1, 6, 8, 9, 10] };
const ATTRIBUTE = {
  ...{ name: 1, tensor: 5, graph: 6, tensors: 10, graphs: 11, sparse: 22, sparses: 23 },
  ...{
    floats: 7,
    lists: [7, 8, 9],
    scalars: [2, 3, 4],
    type: 20,
    reference: 21,
    other: [13, 14, 15],
  },
};
/** For each `AttributeType` of numbers or strings, the field that has them. */
const FIELD_OF_TYPE: Readonly<Record<number, number>> = { 1: 2, 2: 3, 3: 4, 6: 7, 7: 8, 8: 9 };

/** Costs in a budget's objects. */
const COST = { modelField: 2, attribute: 2, unknownField: 40 };

/** In these domains, lists of integers and strings are an operator's options, such as its strides. */
const NEURAL_DOMAINS = /^(|ai\.onnx|com\.microsoft.*)$/;

/** An UnknownField is one of a later ONNX, which may hold tensors. */
export interface UnknownField {
  readonly span: Span;
}

export type Content = TensorMessage | SparseMessage | UnknownField;

/** A Scope is a graph, or the body of a function. */
interface Scope {
  /** The function or the training graph that it lies in. Its prefix is known once that has been read. */
  readonly owner: { prefix: string; graphs: number };
  /** The graph's number among its owner's graphs: 0 for the outermost, and the others in the order of the file. */
  readonly graph: number;
  readonly depth: number;
}

export interface Found {
  readonly name: string;
  readonly content: Content;
  readonly scope: Scope;
  readonly isInitializer: boolean;
}

interface Attribute {
  name: string;
  readonly span: Span;
  readonly tensors: (TensorMessage | SparseMessage)[];
  isList: boolean;
  /** The field with its numbers or strings, which are read only if they count as a tensor. */
  dataField: number | undefined;
}

const scopeOf = (owner: Scope['owner'], depth = 0): Scope => ({
  owner,
  graph: owner.graphs++,
  depth,
});

export class ModelReader {
  readonly found: Found[] = [];
  readonly #files: Files;
  readonly #cursor: Cursor;
  readonly #reader: MessageReader;

  constructor(files: Files, cursor: Cursor) {
    this.#files = files;
    this.#cursor = cursor;
    this.#reader = new MessageReader(cursor);
  }

  /** Fills `found`, and gives the model's notes. */
  async read(): Promise<Record<string, unknown>> {
    const [reader, { file, budget }] = [this.#reader, this.#cursor];
    const notes: Record<string, unknown> = {};
    const [opsets, properties] = [new Map<string, number>(), new Map<string, string>()];
    const main = { prefix: '', graphs: 0 };
    let trainings = 0;
    const visit = async (field: Field): Promise<void> => {
      const { number, wire, value, span } = field;
      budget.spend(COST.modelField);
      if (MODEL_NOTES[number])
        notes[MODEL_NOTES[number]] = wire === 'varint' ? value : await reader.text(field);
      else if (wire !== 'delimited') return;
      else if (number === MODEL.graph) await this.#graph(span, scopeOf(main));
      else if (number === MODEL.function) await this.#function(span);
      else if (number === MODEL.training) await this.#training(span, trainings++);
      else if (number === MODEL.metadataProps) properties.set(...(await readEntry(reader, field)));
      else if (number === MODEL.opsetImport) {
        let [domain, version] = ['', 0];
        await reader.forEachField(span, (inner) => {
          if (inner.number === 2) version = inner.value;
          return inner.number === 1 && reader.withText(inner, (text) => (domain = text));
        });
        budget.spendKey(domain);
        opsets.set(domain || 'ai.onnx', version);
      } else this.#other(field, MODEL, { owner: main, graph: 0, depth: 0 });
    };
    await reader.forEachField(wholeOf(file), visit);
    if (main.graphs === 0) throw malformed(file.name, 'it has no graph, or is cut short before it');
    return { ...notes, opset_import: opsets, metadata_props: properties };
  }

  #add(scope: Scope, name: string, content: Content, isInitializer = false): void {
    this.found.push({ name, content, scope, isInitializer });
  }

  /** Passes over a field only if it is known to hold no tensor. */
  #other({ number, wire, span }: Field, { other }: { other: number[] }, scope: Scope): void {
    if (wire !== 'delimited' || span.length === 0 || other.includes(number)) return;
    this.#cursor.budget.spend(COST.unknownField);
    this.#add(scope, `unknown_field_${number}`, { span });
  }

  #training(span: Span, index: number): Promise<void> {
    return this.#reader.forEachDelimited(span, (field) => {
      const within = (part: string) =>
        scopeOf({ prefix: `training_info.${index}.${part}`, graphs: 0 });
      if (field.number === TRAINING.initialization)
        return this.#graph(field.span, within('initialization.'));
      if (field.number === TRAINING.algorithm) return this.#graph(field.span, within('algorithm.'));
      return this.#other(field, TRAINING, within(''));
    });
  }

  async #function(span: Span): Promise<void> {
    const reader = this.#reader;
    const scope = scopeOf({ prefix: '', graphs: 0 });
    const names = [FUNCTION.domain, FUNCTION.name, FUNCTION.overload];
    const parts = ['', '', ''];
    await reader.forEachDelimited(span, (field) => {
      const place = names.indexOf(field.number);
      if (place !== -1) return reader.withText(field, (text) => (parts[place] = text));
      if (field.number === FUNCTION.node) return this.#node(field.span, scope);
      if (field.number !== FUNCTION.attribute) return this.#other(field, FUNCTION, scope);
      // The default of an attribute, which a Constant in the body may refer to.
      return this.#attribute(field.span, scope).then((one) =>
        this.#addAttribute(scope, one.name, one, ATTRIBUTE.lists),
      );
    });
    scope.owner.prefix = `functions.${parts.filter(Boolean).join('.')}.`;
  }

  #graph(span: Span, scope: Scope): Promise<void> {
    if (scope.depth === limits.depth) throw tooDeep();
    return this.#reader.forEachDelimited(span, (field) => {
      if (field.number === GRAPH.node) return this.#node(field.span, scope);
      if (field.number === GRAPH.initializer)
        return readTensor(this.#files, this.#reader, field.span).then((tensor) =>
          this.#add(scope, tensor.name, tensor, true),
        );
      if (field.number === GRAPH.sparseInitializer)
        return readSparse(this.#files, this.#reader, field.span).then((sparse) =>
          this.#add(scope, sparse.values.name, sparse, true),
        );
      return this.#other(field, GRAPH, scope);
    });
  }

  async #node(span: Span, scope: Scope): Promise<void> {
    const reader = this.#reader;
    let [output, name, opType, domain] = ['', '', '', ''];
    const attributes: Attribute[] = [];
    await reader.forEachDelimited(span, (field) => {
      switch (field.number) {
        case NODE.output:
          return output || reader.withText(field, (text) => (output = text));
        case NODE.name:
          return output || reader.withText(field, (text) => (name = text));
        case NODE.opType:
          return reader.withText(field, (text) => (opType = text));
        case NODE.domain:
          return reader.withText(field, (text) => (domain = text));
        case NODE.attribute:
          return this.#attribute(field.span, scope).then((one) => attributes.push(one));
        default:
          return this.#other(field, NODE, scope);
      }
    });
    const label = output || name || opType;
    const isConstant = opType === 'Constant';
    let dataFields = NEURAL_DOMAINS.test(domain) ? [ATTRIBUTE.floats] : ATTRIBUTE.lists;
    if (isConstant) dataFields = [...ATTRIBUTE.lists, ...ATTRIBUTE.scalars];
    for (const one of attributes)
      await this.#addAttribute(scope, isConstant ? label : `${label}.${one.name}`, one, dataFields);
  }

  /** The branches of an `If` and the bodies of `Loop` and `Scan` are graphs in attributes. */
  async #attribute(span: Span, scope: Scope): Promise<Attribute> {
    const reader = this.#reader;
    const attribute: Attribute = {
      name: '',
      span,
      tensors: [],
      isList: false,
      dataField: undefined,
    };
    let [type, isReference] = [0, false];
    this.#cursor.budget.spend(COST.attribute);
    await reader.forEachField(span, (field) => {
      const { number } = field;
      if (ATTRIBUTE.lists.includes(number) || ATTRIBUTE.scalars.includes(number))
        attribute.dataField = number;
      else if (number === ATTRIBUTE.type) type = field.value;
      else if (number === ATTRIBUTE.reference) isReference = field.span.length > 0;
      else if (field.wire !== 'delimited') return undefined;
      else if (number === ATTRIBUTE.name)
        return reader.withText(field, (text) => (attribute.name = text));
      else if (number === ATTRIBUTE.graph || number === ATTRIBUTE.graphs)
        return this.#graph(field.span, scopeOf(scope.owner, scope.depth + 1));
      else {
        const isSparse = number === ATTRIBUTE.sparse || number === ATTRIBUTE.sparses;
        if (!isSparse && number !== ATTRIBUTE.tensor && number !== ATTRIBUTE.tensors)
          return this.#other(field, ATTRIBUTE, scope);
        attribute.isList = number === ATTRIBUTE.tensors || number === ATTRIBUTE.sparses;
        return (isSparse ? readSparse : readTensor)(this.#files, reader, field.span).then((one) =>
          attribute.tensors.push(one),
        );
      }
      return undefined;
    });
    // An empty list has no field, and some writers leave out a zero. A reference has its value elsewhere.
    if (!isReference) attribute.dataField = FIELD_OF_TYPE[type] ?? attribute.dataField;
    return attribute;
  }

  /** Adds an attribute's tensors, and its numbers or strings if they are in one of `dataFields`. */
  async #addAttribute(
    scope: Scope,
    name: string,
    { span, tensors, isList, dataField }: Attribute,
    dataFields: readonly number[],
  ): Promise<void> {
    for (const [i, tensor] of tensors.entries())
      this.#add(scope, isList ? `${name}.${i}` : name, tensor);
    if (dataField !== undefined && dataFields.includes(dataField))
      this.#add(scope, name, await readAttributeData(this.#files, this.#reader, span, dataField));
  }
}
