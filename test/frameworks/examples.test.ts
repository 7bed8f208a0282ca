import { expect, test } from 'vitest';
import { startNode } from '../support/child.js';

test.each(['jax.js', 'tfjs.js cpu', 'tfjs.js wasm', 'onnx.js'])(
  '%s resumes in a new process, and matches an unbroken run',
  async (command) => {
    const { code, stdout, stderr } = await startNode(`examples/frameworks/${command}`.split(' '))
      .ended;
    expect({ code, stderr }).toEqual({ code: 0, stderr: '' });
    expect(stdout).toMatch(/resumed and did 50 more.*\n.*bit for bit/);
  },
);
