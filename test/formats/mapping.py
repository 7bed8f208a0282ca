"""Writes the files of mapping.test.ts into the directory that standard input names, as JSON."""

import json
import os
import sys

import numpy as np
import torch
from safetensors.torch import save_file

os.chdir(json.load(sys.stdin))
whole = torch.rand(256, 256)
half = torch.rand(3).bfloat16()
np.save("plain.npy", whole.numpy())
torch.save({"whole": whole, "rows": whole[128:], "row": whole[1], "transposed": whole.T, "half": half}, "views.pt")
save_file({"bytes": torch.ones(3, dtype=torch.uint8), "half": half, "doubles": torch.rand(2).double()}, "mixed.safetensors")
print("null")
