"""Saves a run on a disk as Orbax does on gs://: in place, with commit_success.txt and no rename.

Steps 1 and 2 commit. The process ends in step 3, whose item has committed. Usage: commit-files.py PATH
"""

import logging
import os
import sys
import types

import numpy as np
import orbax.checkpoint as ocp
from orbax.checkpoint._src.path import atomicity, atomicity_defaults

logging.disable(logging.ERROR)
atomicity_defaults.gcs_utils = types.SimpleNamespace(is_gcs_path=lambda _: True)
finalize = atomicity.CommitFileTemporaryPath.finalize


async def finalize_or_end(path):
    if path.get_final().name == "3":
        print("null", flush=True)
        os._exit(0)
    await finalize(path)


atomicity.CommitFileTemporaryPath.finalize = finalize_or_end
options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], best_mode="min")
with ocp.CheckpointManager(sys.argv[1], options=options) as manager:
    for step in (1, 2, 3):
        state = {"w": np.full(1000, step, np.float32), "step": step}
        manager.save(step, args=ocp.args.StandardSave(state), metrics={"loss": 1 / step})
