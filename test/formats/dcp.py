"""Writes checkpoints of torch.distributed.checkpoint from four processes, for dcp.test.ts."""

import ctypes
import hashlib
import io
import json
import os
import pickle
import shutil
import sys
import traceback
import warnings
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard.sharded_tensor import Shard as LocalShard
from torch.distributed._shard.sharded_tensor import ShardMetadata, init_from_local_shards
from torch.distributed.checkpoint._extension import StreamTransformExtension
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

RANKS = 4
DTYPES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64
complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""".split()

# Five boxes of a 7 x 9 matrix that no straight cut separates: row, column, height, width and rank.
PINWHEEL = [(0, 0, 2, 6, 0), (0, 6, 5, 3, 1), (5, 2, 2, 7, 2), (2, 0, 5, 2, 3), (2, 2, 3, 4, 0)]


class Zstd(StreamTransformExtension):
    """PyTorch's ZStandard over libzstd itself, since the environment has neither of the modules that it uses."""

    @staticmethod
    def registry_name():
        return "stream.zstd"

    @staticmethod
    def from_descriptor(version):
        raise NotImplementedError

    def get_descriptor(self):
        return "stream.zstd/1"

    def transform_from(self, input):
        raise NotImplementedError

    def transform_to(self, output):
        library = ctypes.CDLL(os.path.join(sys.prefix, "lib", "libzstd.so.1"))
        size_t = library.ZSTD_compress.restype = ctypes.c_size_t

        class Writer(io.BytesIO):
            def close(self):
                if not self.closed:
                    data = self.getvalue()
                    frame = ctypes.create_string_buffer(2 * len(data) + 1024)
                    size = library.ZSTD_compress(frame, size_t(len(frame)), data, size_t(len(data)), 1)
                    output.write(frame.raw[:size])
                super().close()

        return Writer()


def noise(shape, dtype=torch.float32):
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    size = torch.empty((), dtype=dtype).element_size()
    return torch.randint(0, 64, (*shape[:-1], shape[-1] * size), dtype=torch.uint8).view(dtype)


def describe(value):
    """A tree as describeTree of support.ts gives it."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value)
    if isinstance(value, torch.Tensor):
        dtype, shape = str(value.dtype).removeprefix("torch."), list(value.shape)
        data = value.detach().contiguous().reshape(-1).view(torch.uint8) if value.numel() else torch.empty(0)
        if dtype == "float4_e2m1fn_x2":
            dtype, shape[-1], data = "float4_e2m1fn", 2 * shape[-1], torch.stack([data & 15, data >> 4], 1)
        return f"{dtype}{shape} {hashlib.sha1(data.numpy().tobytes()).hexdigest()}"
    if isinstance(value, dict):
        return {str(key): describe(item) for key, item in value.items()}
    return [describe(item) for item in value] if isinstance(value, (list, tuple)) else value


class Sharder:
    """Shards tensors, and remembers the whole of each."""

    def __init__(self):
        self.line, self.square = init_device_mesh("cpu", (RANKS,)), init_device_mesh("cpu", (2, 2))
        self.wholes = {}

    def spread(self, whole, *placements):
        mesh = self.line if len(placements) == 1 else self.square
        return self.remember(distribute_tensor(whole, mesh, placements, src_data_rank=None), whole)

    def cut(self, whole, boxes, arrange=torch.clone):
        shards = [
            LocalShard(
                arrange(whole[row : row + height, column : column + width].contiguous()),
                ShardMetadata([row, column], [height, width], f"rank:{rank}/cpu"),
            )
            for row, column, height, width, rank in boxes
            if rank == dist.get_rank()
        ]
        sharded = init_from_local_shards([LocalShard(s.tensor.contiguous(), s.metadata) for s in shards], whole.shape)
        # The constructor accepts only contiguous shards, but a save takes any.
        for made, shard in zip(sharded.local_shards(), shards):
            made.tensor = shard.tensor
        return self.remember(sharded, whole)

    def remember(self, sharded, whole):
        self.wholes[id(sharded)] = (sharded, whole)
        return sharded

    def whole(self, value):
        if isinstance(value, dict):
            return {key: self.whole(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.whole(item) for item in value]
        return self.wholes.get(id(value), (None, value))[1]


def optimizer_state(sharder):
    weight = torch.nn.Parameter(torch.randn(6, 5))
    optimizer = torch.optim.AdamW([weight], lr=0.25)
    weight.grad = torch.randn(6, 5)
    optimizer.step()
    state = optimizer.state_dict()
    moments = {key: sharder.spread(one, Shard(0)) if one.dim() else one for key, one in state["state"][0].items()}
    return {**state, "state": {0: moments}}


def save_all(root):
    torch.manual_seed(0)
    sharder = Sharder()
    spread, cut, rank = sharder.spread, sharder.cut, dist.get_rank()
    counting = torch.arange(63, dtype=torch.int32).reshape(7, 9)
    flat = {
        "rows": spread(noise((10, 3)), Shard(0)),
        "columns": spread(noise((3, 11), torch.bfloat16), Shard(1)),
        "both": spread(noise((5, 2, 7)), Shard(0), Shard(2)),
        "twice": spread(noise((9, 2)), Shard(0), Shard(0)),
        "replicas": spread(noise((5, 4)), Replicate(), Shard(1)),
        "few": spread(noise((2, 3)), Shard(0)),
        "empty": spread(torch.empty(0, 3), Shard(0)),
        "plain": noise((4,)),
        "scalar": torch.tensor(7),
    }
    tensors = {
        **flat,
        "pinwheel": cut(counting, PINWHEEL),
        "transposed": cut(counting.clone(), PINWHEEL, lambda shard: shard.t().contiguous().t()),
        "permuted": noise((2, 3, 4)).permute(2, 0, 1),
        "stepped": noise((6, 6))[::2, 1:],
    }
    # A view with repeats is saved as it is, if its storage has as many elements as it.
    repeated = cut(counting[:, :1].expand(7, 9).clone(), PINWHEEL, lambda shard: shard[:, :1].expand(shard.shape))
    nested = {
        "model": {"layers": [{"w": tensors["rows"]}, {"w": tensors["both"], "name": "last"}], "a.b": tensors["few"]},
        "tensors": tensors,
        "dtypes": {name: spread(noise((3, 5), getattr(torch, name)), Shard(0), Shard(1)) for name in DTYPES},
        "optimizer": optimizer_state(sharder),
        "values": {"step": 12, "none": None, "list": [1, [2.5, "x"]], "pair": (noise((3,)), np.arange(9_000.0))},
    }
    views = {"repeated": repeated, "pairs": spread(noise((3, 7), torch.float4_e2m1fn_x2), Shard(1))}
    large = {"w": spread(noise((1100, 4099)), Shard(0), Shard(1))}
    expected = {}

    def save(name, state, writer=dcp.FileSystemWriter, save_options={}, **options):
        if writer is dcp.FileSystemWriter:
            options["sync_files"] = False
        dcp.save(state, storage_writer=writer(os.path.join(root, name), **options), **save_options)
        expected[name] = describe(sharder.whole(state))

    alone = {"use_collectives": False}
    save("nested", nested)
    save("flat", flat, save_options={"planner": dcp.DefaultSavePlanner(flatten_state_dict=False)})
    save("views", views)
    save("large", large)
    save("file-each", tensors, single_file_per_rank=False, thread_count=2)
    save("zstd", nested, _extensions=[Zstd()])
    save("zstd-large", large, _extensions=[Zstd()])
    save("per-rank", nested, save_options=alone)
    save("per-rank-zstd", flat, save_options=alone, _extensions=[Zstd()])
    save("inner-safetensors", {**flat, "step": 3}, serialization_format=SerializationFormat.SAFETENSORS)
    save("safetensors", flat, dcp.HuggingFaceStorageWriter, save_distributed=True)
    halves = {name: 1 + i % 2 for i, name in enumerate(flat)}
    save("safetensors-parts", flat, dcp.HuggingFaceStorageWriter, save_distributed=True, fqn_to_index_mapping=halves)
    save("disagreeing", {"same": torch.ones(2), "own": torch.tensor([rank]), "value": rank}, save_options=alone)
    del expected["disagreeing"]
    with torch.utils.serialization.config.patch({"save.compute_crc32": False, "save.storage_alignment": 4096}):
        save("unchecked", flat)
        save("unchecked-zstd", flat, _extensions=[Zstd()])
    if rank == 0:
        whole = {"w": noise((3, 2))}
        save("one-process", whole, dcp.HuggingFaceStorageWriter, {"no_dist": True})
        edit_boxes(root, "gap", lambda chunks: chunks.pop())
        edit_boxes(root, "overlap", lambda chunks: setattr(chunks[0], "sizes", torch.Size([4, 3])))
        save_many(os.path.join(root, "many"), 100_000)
        save_wide(os.path.join(root, "wide"), 400, 512)
    return expected


def save_wide(path, count, ranks):
    """Lists one shard for each tensor and rank. As in a real save, each rank's objects have been through a pickle."""
    dcp.save({"w": torch.arange(4.0).reshape(2, 2)}, checkpoint_id=path, no_dist=True)
    with open(os.path.join(path, ".metadata"), "rb") as file:
        metadata = pickle.load(file)
    tensor, (_, place) = metadata.state_dict_metadata.pop("w"), metadata.storage_data.popitem()
    names = [f"model.layers.{i}.mlp.down_proj.weight" for i in range(count)]
    metadata.planner_data = {name: (name,) for name in names}
    for name in names:
        boxes = [ChunkStorageMetadata(torch.Size([2 * rank, 0]), torch.Size([2, 2])) for rank in range(ranks)]
        metadata.state_dict_metadata[name] = replace(tensor, size=torch.Size([2 * ranks, 2]), chunks=boxes)
    for rank in range(ranks):
        file_name = f"__{rank}_0.distcp"
        if rank > 0:
            os.link(os.path.join(path, place.relative_path), os.path.join(path, file_name))
        for name in pickle.loads(pickle.dumps(names)):
            metadata.storage_data[MetadataIndex(name, [2 * rank, 0], rank)] = type(place)(file_name, 0, place.length)
    with open(os.path.join(path, ".metadata"), "wb") as file:
        pickle.dump(metadata, file)


def save_many(path, count):
    """Saves one tensor and lists it under many names, which is much quicker than saving as many."""
    dcp.save({"w": torch.ones(2, 2)}, checkpoint_id=path, no_dist=True)
    with open(os.path.join(path, ".metadata"), "rb") as file:
        metadata = pickle.load(file)
    one = pickle.dumps((metadata.state_dict_metadata.pop("w"), *metadata.storage_data.popitem()))
    metadata.planner_data.clear()
    for i in range(count):
        name = f"model.layers.{i}.mlp.down_proj.weight"
        tensor, index, place = pickle.loads(one)
        object.__setattr__(index, "fqn", name)
        place.relative_path = sys.intern(place.relative_path)
        metadata.state_dict_metadata[name] = tensor
        metadata.planner_data[name] = (name,)
        metadata.storage_data[index] = place
    with open(os.path.join(path, ".metadata"), "wb") as file:
        pickle.dump(metadata, file)


def edit_boxes(root, name, edit):
    path = os.path.join(shutil.copytree(os.path.join(root, "flat"), os.path.join(root, name)), ".metadata")
    with open(path, "rb") as file:
        metadata = pickle.load(file)
    edit(metadata.state_dict_metadata["rows"].chunks)
    with open(path, "wb") as file:
        pickle.dump(metadata, file)


def write(root):
    """Forks the other ranks, which is quicker than importing PyTorch in each."""
    torch.set_num_threads(1)
    torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])  # The first optimizer imports much more.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    result = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Gloo prints there.
    rank = next((rank for rank in range(1, RANKS) if os.fork() == 0), 0)
    try:
        dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=RANKS)
        expected = save_all(root)
        dist.barrier()
        if rank == 0:
            print(json.dumps(expected), file=result, flush=True)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(**json.load(sys.stdin))
