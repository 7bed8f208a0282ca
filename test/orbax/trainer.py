"""Training programs as people write them with Flax and Orbax. Usage: trainer.py ROOT PROGRAM...

Each resumes its run in ROOT if that has a step, checks what it got, and saves the next step.
"""

import json
import logging
import sys
import warnings

import flax
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax.training import checkpoints
from orbax.checkpoint import v1

A = ocp.args
IS_NEW = hasattr(v1, "save")  # Orbax 0.12 renamed the calls, and the main item.
CONFIG = {"seed": 2**63 + 1, "rate": 0.1, "name": "é", "rng": np.random.default_rng(0).bit_generator.state}


def state_at(step, with_key=True):
    state = {"w": jnp.full(4, float(step)), "tokens": 2**62 + 1, "scale": 1.0}
    return {**state, "key": jax.random.key(7)} if with_key else state


def check(state, step, with_key=True):
    assert state["w"].tolist() == [step] * 4 and state["tokens"] == 2**62 + 1 and state["scale"] == 1, state
    if with_key:
        key = jax.random.key(7)
        assert state["key"].dtype == key.dtype and jax.random.uniform(state["key"]) == jax.random.uniform(key)


def with_flax(path, with_orbax=True):
    flax.config.update("flax_use_orbax_checkpointing", with_orbax)
    step = max(checkpoints.available_steps(path), default=0) if checkpoints.latest_checkpoint(path) else 0
    if step:
        check(checkpoints.restore_checkpoint(path, state_at(0, False)), step, False)
    checkpoints.save_checkpoint(path, state_at(step + 1, False), step + 1, keep=2)
    return step


def with_manager(path, save, restore, check_step, **options):
    with ocp.CheckpointManager(path, options=ocp.CheckpointManagerOptions(max_to_keep=2, **options)) as manager:
        step = manager.latest_step() or 0
        if step:
            check_step(manager.restore(step, args=restore), step)
        manager.save(step + 1, args=save(step + 1))
    return step


def with_one_item(path):
    save = lambda step: A.StandardSave(state_at(step))
    return with_manager(path, save, A.StandardRestore(state_at(0)), check, step_format_fixed_length=5)


def with_items(path):
    def save(step):
        return A.Composite(
            state=A.StandardSave(state_at(step)),
            config=A.JsonSave(CONFIG),
            extra=A.PyTreeSave({"mean": np.arange(3.0)}),
            rng=A.JaxRandomKeySave(jax.random.key(3)),
        )

    def check_step(found, step):
        check(found.state, step)
        assert found.config == CONFIG and found.extra["mean"].tolist() == [0, 1, 2], found
        assert found.rng == jax.random.key(3), found

    restore = A.Composite(
        state=A.StandardRestore(state_at(0)),
        config=A.JsonRestore(),
        extra=A.PyTreeRestore(),
        rng=A.JaxRandomKeyRestore(),
    )
    return with_manager(path, save, restore, check_step)


def with_v1(path):
    with v1.training.Checkpointer(path) as run:
        step = run.latest.step if run.latest else 0
        if step:
            check(run.load(step, state_at(0)) if IS_NEW else run.load_pytree(step, state_at(0)), step)
        (run.save if IS_NEW else run.save_pytree)(step + 1, state_at(step + 1), metrics={"loss": 0.5})
    return step


def with_v1_items(path):
    with v1.training.Checkpointer(path) as run:
        step = run.latest.step if run.latest else 0
        if step:
            found = run.load_checkpointables(step)
            check(found["state"], step)
            assert found["config"] == CONFIG, found
        run.save_checkpointables(step + 1, {"state": state_at(step + 1), "config": CONFIG})
    return step


def with_plain_saves(path):
    step = max(ocp.utils.checkpoint_steps(path), default=0)
    with ocp.StandardCheckpointer() as checkpointer:
        if step:
            check(checkpointer.restore(f"{path}/{step}", state_at(0)), step)
        checkpointer.save(f"{path}/{step + 1}", state_at(step + 1))
    return step


def with_v1_json(path):
    if IS_NEW:
        context = v1.Context()
        context.checkpointables.registry = v1.handlers.local_registry()
        context.checkpointables.registry.add(v1.handlers.JsonHandler, checkpointable_name="config")
    else:
        options = v1.options.CheckpointablesOptions.create_with_handlers(config=v1.handlers.JsonHandler)
        context = v1.Context(checkpointables_options=options)
    with context:
        return with_v1_items(path)


PROGRAMS = {
    "flax": with_flax,
    "msgpack": lambda path: with_flax(path, False),
    "one-item": with_one_item,
    "items": with_items,
    "v1": with_v1,
    "v1-items": with_v1_json,
    "plain": with_plain_saves,
    "v1-main-item": lambda _: "state" if IS_NEW else "pytree",
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)

    def attempt(name):
        try:
            return PROGRAMS[name](f"{sys.argv[1]}/{name}")
        except Exception as error:
            return repr(error)

    print(json.dumps({name: attempt(name) for name in sys.argv[2:]}))
