"""Times rows by Python's safetensors for `tensorkeep bench rows`.

Each line of input is a path, a tensor's name and indices, as JSON. It is answered with the
milliseconds that get_slice takes for those rows, one by one, with the file already open.
"""

import functools
import json
import sys
import time

from safetensors import safe_open

open_once = functools.cache(lambda path: safe_open(path, framework="numpy"))

for line in sys.stdin:
    path, name, indices = json.loads(line)
    table = open_once(path).get_slice(name)
    began = time.perf_counter()
    rows = [table[index : index + 1] for index in indices]
    print(1000 * (time.perf_counter() - began), flush=True)
