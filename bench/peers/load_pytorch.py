"""Times torch.load for `tensorkeep bench pytorch`.

Each line of input is JSON, and is answered with milliseconds. With `shapes`, tensors of those are
saved to `file`; without, that file is loaded cold.
"""

import gc
import json
import os
import sys
import time

import numpy as np
import torch

for line in sys.stdin:
    request = json.loads(line)
    path = request["file"]
    if "shapes" in request:
        torch.save({f"w{i}": torch.rand(shape) for i, shape in enumerate(request["shapes"])}, path)
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if "shapes" in request:
        print(0, flush=True)
        continue
    # As settleMemory in bench/memory.ts.
    gc.collect()
    np.empty(2 * os.path.getsize(path), np.uint8)[::4096] = 1
    began = time.perf_counter()
    tensors = torch.load(path)
    ended = time.perf_counter()
    del tensors
    print(1000 * (ended - began), flush=True)
