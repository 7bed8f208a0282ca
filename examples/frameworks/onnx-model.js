// A recurrent cell, `next = tanh(state × weights + input)`, written out as an ONNX file.
// The numbers are those of the fields in onnx.proto.
const varint = (n) => (n < 128 ? [n] : [(n % 128) | 128, ...varint(Math.floor(n / 128))]);
const number = (field, value) => [field << 3, ...varint(value)];
const bytes = (field, ...parts) => [
  (field << 3) | 2,
  ...varint(parts.flat().length),
  ...parts.flat(),
];
const text = (field, value) => bytes(field, [...Buffer.from(value)]);

const node = (operator, inputs, output) =>
  bytes(1, ...inputs.map((name) => text(1, name)), text(2, output), text(4, operator));

function floats(field, name, shape) {
  const dimensions = shape.map((length) => bytes(1, number(1, length)));
  return bytes(field, text(1, name), bytes(2, bytes(1, number(1, 1), bytes(2, ...dimensions))));
}

export function recurrentCell(width) {
  const graph = bytes(
    7,
    node('MatMul', ['state', 'weights'], 'product'),
    node('Add', ['product', 'input'], 'sum'),
    node('Tanh', ['sum'], 'next'),
    text(2, 'cell'),
    floats(11, 'state', [1, width]),
    floats(11, 'weights', [width, width]),
    floats(11, 'input', [1, width]),
    floats(12, 'next', [1, width]),
  );
  const [irVersion, opset] = [number(1, 8), bytes(8, number(2, 17))];
  return Uint8Array.from([...irVersion, ...graph, ...opset]);
}
