"""Times Python's mappings for `tensorkeep bench mmap`.

Each line of input is JSON, and is answered with the milliseconds that mapping `file` takes. With
`source`, the tensors of that safetensors file are first saved to `file` by torch.save.
"""

import gc
import json
import sys
import time

import torch
from safetensors.torch import load_file

for line in sys.stdin:
    request = json.loads(line)
    path = request["file"]
    if "source" in request:
        torch.save({name: one.clone() for name, one in load_file(request["source"]).items()}, path)
    gc.collect()
    began = time.perf_counter()
    tensors = torch.load(path, mmap=True) if path.endswith(".pt") else load_file(path)
    ended = time.perf_counter()
    del tensors
    print(1000 * (ended - began), flush=True)
