"""Times Blosc2 on one thread for `tensorkeep bench codec`.

Each line of input is JSON, and is answered with a line. One with `bytes` is followed by the data.
One with `codec` gets the processor time of coding that data with the byte shuffle, and its size.
"""

import json
import sys
import time

import blosc2

CHUNK_BYTES = 4 * 2**20


def measure(data, width, codec, level):
    settings = {"codec": blosc2.Codec[codec], "clevel": level, "typesize": width, "nthreads": 1}
    chunks = [data[at : at + CHUNK_BYTES] for at in range(0, len(data), CHUNK_BYTES)]
    encoded = [blosc2.compress2(chunk, **settings) for chunk in chunks]
    target = bytearray(data)
    target.reverse()
    began = time.process_time()
    # The results are dropped, so that fresh pages for them are not counted.
    for chunk in chunks:
        blosc2.compress2(chunk, **settings)
    between = time.process_time()
    for i, chunk in enumerate(encoded):
        part = memoryview(target)[i * CHUNK_BYTES : (i + 1) * CHUNK_BYTES]
        blosc2.decompress2(chunk, dst=part, nthreads=1)
    ended = time.process_time()
    if target != data.obj:
        raise RuntimeError("Blosc2 decoded other bytes than it encoded")
    return {
        "encodeMs": 1000 * (between - began),
        "decodeMs": 1000 * (ended - between),
        "stored": sum(map(len, encoded)) / len(data),
    }


for line in sys.stdin.buffer:
    request = json.loads(line)
    reply = None
    if "bytes" in request:
        data, width = memoryview(sys.stdin.buffer.read(request["bytes"])), request["width"]
    else:
        reply = measure(data, width, **request)
    print(json.dumps(reply), flush=True)
