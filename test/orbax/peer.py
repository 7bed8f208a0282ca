"""Does things with real Orbax for the tests. Usage: peer.py FUNCTION < arguments.json"""

import hashlib
import json
import logging
import math
import sys
import warnings

import numpy as np
import orbax.checkpoint as ocp


def describe(value):
    """A tree as JSON, with each array as its dtype, shape and digest."""
    if isinstance(value, dict):
        return {key: describe(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [describe(item) for item in value]
    if hasattr(value, "dtype"):
        array = np.asarray(value)
        return f"{array.dtype.name}{list(array.shape)} {hashlib.sha1(array.tobytes()).hexdigest()}"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float {value}"
    return value


READERS = {
    "standard": lambda path: ocp.StandardCheckpointer().restore(path),
    "pytree": lambda path: ocp.PyTreeCheckpointer().restore(path),
    "v1": lambda path: __import__("orbax.checkpoint.experimental.v1", fromlist=["v1"]).load_pytree(
        path, checkpointable_name=None
    ),
}


def restore(paths, reader="standard"):
    def attempt(path):
        try:
            return {"tree": describe(READERS[reader](path))}
        except Exception as error:
            return {"error": repr(error)}

    return [attempt(path) for path in paths]


def shards(path):
    """For each sharded leaf, the part that each device got."""

    def box(shard):
        return {"start": [part.start or 0 for part in shard.index], "shape": shard.data.shape}

    return {
        key: {f"cpu:{shard.device.id}": box(shard) for shard in leaf.addressable_shards}
        for key, leaf in READERS["standard"](path).items()
        if hasattr(leaf, "addressable_shards")
    }


def metadata(path):
    step = ocp.StandardCheckpointer().metadata(path)
    return {"custom": step.custom_metadata, "committedMs": step.commit_timestamp_nsecs // 10**6}


def save_plain(path):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path, {"w": np.arange(4, dtype=np.float32)})


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    print(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
