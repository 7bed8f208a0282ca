"""Runs one Python checkpointer for `tensorkeep bench --peers`.

The first line of input has the shapes and widths of the leaves, as JSON, and their bytes follow it.
Each later line is the name of a mode and a path, as JSON, and is answered with the measurements of
one save and restore there.
"""

import gc
import json
import logging
import os
import shutil
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def as_bfloat16(arrays):
    import ml_dtypes

    return {k: a.view(ml_dtypes.bfloat16) if a.itemsize == 2 else a for k, a in arrays.items()}


class Orbax:
    """With NumPy leaves, which are mutable as typed arrays are."""

    def __init__(self, arrays):
        import orbax.checkpoint as ocp

        self.tree = as_bfloat16(arrays)
        self.checkpointer = ocp.StandardCheckpointer()

    def start(self, path):
        self.checkpointer.save(path, self.tree)

    def wait(self):
        self.checkpointer.wait_until_finished()

    def restore(self, path):
        return self.checkpointer.restore(path)


class OrbaxOnJax(Orbax):
    """With jax.Array leaves, which cannot change and so need no snapshot."""

    def __init__(self, arrays):
        super().__init__(arrays)
        self.arrays = self.tree

    def prepare(self):
        import jax

        self.tree = jax.block_until_ready({k: jax.numpy.array(a) for k, a in self.arrays.items()})


class Flax:
    """Its own msgpack format, through AsyncManager."""

    def __init__(self, arrays):
        import flax
        from flax.training import checkpoints

        flax.config.update("flax_use_orbax_checkpointing", False)
        self.tree = as_bfloat16(arrays)
        self.checkpoints = checkpoints
        self.manager = checkpoints.AsyncManager()

    def start(self, path):
        self.checkpoints.save_checkpoint(path, self.tree, 0, async_manager=self.manager)

    def wait(self):
        self.manager.wait_previous_save()

    def restore(self, path):
        return self.checkpoints.restore_checkpoint(path, None)


class Safetensors:
    def __init__(self, arrays):
        import safetensors.numpy

        self.tree = arrays
        self.api = safetensors.numpy

    def start(self, path):
        path.mkdir()
        self.api.save_file(self.tree, path / "state.safetensors")

    def wait(self):
        """Its save is not asynchronous."""

    def restore(self, path):
        return self.api.load_file(path / "state.safetensors")


class PyTorch:
    """torch.distributed.checkpoint's async_save."""

    def __init__(self, arrays):
        import torch
        import torch.distributed.checkpoint as dcp

        dtypes = {1: torch.uint8, 2: torch.bfloat16, 4: torch.float32}
        self.tree = {k: torch.from_numpy(a).view(dtypes[a.itemsize]) for k, a in arrays.items()}
        self.dcp = dcp

    def start(self, path):
        self.future = self.dcp.async_save(self.tree, checkpoint_id=path, no_dist=True)

    def wait(self):
        self.future.result()

    def restore(self, path):
        fresh = {k: t.new_empty(t.shape) for k, t in self.tree.items()}
        self.dcp.load(fresh, checkpoint_id=path, no_dist=True)
        return fresh


class TunedPyTorch(PyTorch):
    """With a stager that keeps its memory from save to save, and a writer thread for each core."""

    def __init__(self, arrays):
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().__init__(arrays)
        # The other two options need another process, or return before the snapshot is taken.
        with_gpu = getattr(self, "on_gpu", False)
        self.stager = DefaultStager(
            StagingOptions(
                use_pinned_memory=with_gpu,
                use_shared_memory=False,
                use_async_staging=False,
                use_non_blocking_copy=with_gpu,
            )
        )

    def start(self, path):
        writer = self.dcp.FileSystemWriter(path, thread_count=len(os.sched_getaffinity(0)))
        self.future = self.dcp.async_save(
            self.tree, storage_writer=writer, async_stager=self.stager, no_dist=True
        )


def receive(stream):
    """Leaves of two bytes come as their bits, since NumPy has no bfloat16."""
    import numpy as np

    dtypes = {1: np.uint8, 2: np.uint16, 4: np.float32}
    arrays = {}
    for i, layout in enumerate(json.loads(stream.readline())):
        arrays[f"w{i}"] = array = np.empty(layout["shape"], dtypes[layout["width"]])
        stream.readinto(array)
    return arrays


def for_each_descriptor(root, action):
    for path in (root, *root.rglob("*")):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            action(descriptor)
        finally:
            os.close(descriptor)


def settle_memory(arrays):
    """As settleMemory in bench/memory.ts."""
    import numpy as np

    gc.collect()
    np.empty(2 * sum(array.nbytes for array in arrays.values()), np.uint8)[::4096] = 1


def finish(peer, path):
    peer.wait()
    for_each_descriptor(path, os.fsync)  # Not every peer syncs by itself.


def time_lost(peer, path):
    """As timeLost in bench/lost.ts."""
    operate = peer.operation()

    def operate_until(is_over):
        count = 0
        while not is_over():
            operate()
            count += 1
        return count

    def time_operation():
        start = time.perf_counter()
        count = operate_until(lambda: time.perf_counter() - start > 0.15)
        return (time.perf_counter() - start) / count

    before = time_operation()
    with ThreadPoolExecutor(1) as waiter:
        start = time.perf_counter()
        peer.start(path)
        finishing = waiter.submit(finish, peer, path)
        count = operate_until(finishing.done)
        elapsed = time.perf_counter() - start
    finishing.result()
    return elapsed - count * (before + time_operation()) / 2


def measure(peer, arrays, path):
    for array in arrays.values():
        array.view(f"u{array.itemsize}")[...] ^= 1
    if hasattr(peer, "prepare"):
        peer.prepare()
    settle_memory(arrays)
    processor_began = time.process_time()
    began = time.perf_counter()
    peer.start(path)
    blocked = time.perf_counter()
    finish(peer, path)
    durable = time.perf_counter()
    processor = time.process_time() - processor_began

    for_each_descriptor(path, lambda fd: os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED))
    settle_memory(arrays)
    restore_began = time.perf_counter()
    restored = peer.restore(path)
    restore_ended = time.perf_counter()
    if restored.keys() != arrays.keys():
        raise RuntimeError("the peer restored other leaves than it saved")
    stored = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())

    del restored
    on_gpu = {}
    if hasattr(peer, "on_gpu"):
        shutil.rmtree(path)
        settle_memory(arrays)
        on_gpu = {"onGpu": int(peer.on_gpu), "lostMs": 1000 * time_lost(peer, path)}
    if hasattr(peer, "prepare"):
        peer.tree = None
    return {
        "processorMs": 1000 * processor,
        "blockedMs": 1000 * (blocked - began),
        "durableMs": 1000 * (durable - began),
        "restoreMs": 1000 * (restore_ended - restore_began),
        "storedBytes": stored,
        **on_gpu,
    }


def serve(peers):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    arrays = receive(sys.stdin.buffer)
    print(len(arrays), flush=True)
    started = {}
    for line in sys.stdin.buffer:
        mode, path = json.loads(line)
        if mode not in started:
            started[mode] = peers[mode](arrays)
        sample = measure(started[mode], arrays, Path(path))
        gc.collect()
        print(json.dumps(sample), flush=True)


if __name__ == "__main__":
    serve(
        {
            "orbax": Orbax,
            "orbax, jax.Array": OrbaxOnJax,
            "flax": Flax,
            "safetensors": Safetensors,
            "pytorch": PyTorch,
            "pytorch, tuned": TunedPyTorch,
        }
    )
