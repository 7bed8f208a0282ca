"""Runs a Python checkpointer on arrays of the first GPU, for `tensorkeep bench gpu --peers`.

It speaks as peer.py does. A framework that finds no GPU runs on the CPU, and its answers say so.
"""

import os

from peer import OrbaxOnJax, PyTorch, TunedPyTorch, serve


def work_elements(arrays):
    """Of float32, that one operation reads and writes: as many as in native/probe/gpu_loop.cc."""
    return min(sum(array.nbytes for array in arrays.values()), 2**29) // 4


class OrbaxOnGpu(OrbaxOnJax):
    def __init__(self, arrays):
        # JAX would otherwise take most of the GPU, which the other contenders share.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax

        super().__init__(arrays)
        self.jax = jax
        self.on_gpu = jax.default_backend() == "gpu"

    def operation(self):
        work = self.jax.numpy.ones(work_elements(self.arrays))
        negate = self.jax.jit(lambda values: (-values, values[0]))
        negate(work)
        return lambda: float(negate(work)[1])

    def restore(self, path):
        return self.jax.block_until_ready(self.checkpointer.restore(path, self.tree))


class PyTorchOnGpu(PyTorch):
    def __init__(self, arrays):
        import torch

        super().__init__(arrays)
        self.torch = torch
        self.on_gpu = torch.cuda.is_available()
        self.device = "cuda" if self.on_gpu else "cpu"
        self.elements = work_elements(arrays)
        self.on_host = self.tree

    def prepare(self):
        self.tree = {name: leaf.to(self.device) for name, leaf in self.on_host.items()}

    def operation(self):
        work = self.torch.ones(self.elements, device=self.device)
        return lambda: work.neg_()[0].item()


class TunedPyTorchOnGpu(TunedPyTorch, PyTorchOnGpu):
    """Its stager keeps pinned memory."""


if __name__ == "__main__":
    serve({"orbax": OrbaxOnGpu, "pytorch": PyTorchOnGpu, "pytorch, tuned": TunedPyTorchOnGpu})
