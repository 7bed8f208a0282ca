"""Times Python's safetensors for `tensorkeep bench safetensors`.

Each line of input is a path, as JSON, and is answered with the milliseconds of a cold load.
"""

import gc
import json
import os
import sys
import time

import numpy as np
from safetensors.numpy import load_file

for line in sys.stdin:
    path = json.loads(line)
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    # As settleMemory in bench/memory.ts.
    gc.collect()
    np.empty(2 * os.path.getsize(path), np.uint8)[::4096] = 1
    began = time.perf_counter()
    tensors = load_file(path)
    ended = time.perf_counter()
    del tensors
    print(1000 * (ended - began), flush=True)
