import { inspect, save } from 'tensorkeep';
import { expect, test } from 'vitest';
import { parseDType } from '../../../dist/lib/cli/dtypes.js';
import { cli } from '../../support/child.js';
import { freshPath } from '../../support/files.js';

test.each(
  Object.entries({
    bfloat16: 'bf16 BF16 torch.bfloat16',
    float16: 'f16 fp16 FP16 half torch.half',
    float32: 'f32 fp32 single np.float32',
    float64: 'f64 fp64 double',
    int8: 'i8',
    uint8: 'U8',
    int64: 'long i64',
    float8_e4m3fn: 'fp8_e4m3 F8_E4M3 float8_e4m3fn',
    float8_e4m3: 'float8_e4m3',
    float8_e5m2: 'fp8_e5m2',
  }),
)('%s may be spelt %s', (dtype, spellings) => {
  for (const spelling of spellings.split(' ')) expect(parseDType(spelling)).toBe(dtype);
});

test.each([
  ['float', /float32 or float64/],
  ['fp8', /float8_e4m3fn or float8_e5m2/],
  ['q4_0', /The dtypes are/],
  ['constructor', /The dtypes are/],
])('%s is refused', (spelling, message) => {
  expect(() => parseDType(spelling)).toThrow(message);
});

test('--cast takes those spellings, with and without a path', async () => {
  const { path } = await save(freshPath(), { a: new Float32Array(2), b: new Float32Array(2) });
  const to = freshPath();
  await cli('convert', path, to, '--cast', 'a=half', '--cast', 'bf16');
  expect((await inspect(to)).tensors.map(({ dtype }) => dtype)).toEqual(['float16', 'bfloat16']);
});
