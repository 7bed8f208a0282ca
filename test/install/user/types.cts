import tensorkeep = require('tensorkeep');

const w = tensorkeep.tensor(new Float32Array(2));
// @ts-expect-error: the dtype follows the data.
const dtype: 'int32' = w.dtype;

export = dtype;
