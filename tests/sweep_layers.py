"""Every packing model type with compiled, offloaded and ZeRO-3 layers: `python -m tests.sweep_layers [types]`.

Compilation is as it is by default on a GPU, so a type may run uncompiled. It fails if any model is wrong, or raises.
"""

import sys
from functools import partial
from unittest import mock

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from openrlhf_actor import Actor
from openrlhf_actor.layers import compilable
from openrlhf_actor.layers import compile as choice

from .compiling import counting_graphs, tiles_of, without_code_generation
from .distributed.zero3_steps import check_gradients
from .oracle import logged, ragged_batch, scores
from .ranks import ON_THE_CPU, run_cases
from .sweep import PACKED, TOLERANCE, build, compare, expectation, quiet


def packing_actor(model, offload=False, **options):
    actor = Actor(model, temperature=0.7, **PACKED, **options)
    if model.supports_gradient_checkpointing:
        actor.gradient_checkpointing_enable(offload=offload)
    return actor


def examine(model_type):
    """None for a type that does not build or pack."""
    try:
        model, stock = build(model_type)
        expected = expectation(stock)
        scores(Actor(model, **PACKED), *ragged_batch())
    except Exception:
        return None
    torch.compiler.reset()
    with logged() as log, counting_graphs() as graphs, without_code_generation("cpu"):
        with mock.patch.object(torch.cuda, "is_available", lambda: True), mock.patch.object(compilable, "NARROWEST", 0):
            actor = packing_actor(model)
        with mock.patch.object(choice, "_pays", lambda hidden: True):
            compiled = compare(actor, *expected)
    reasons = [line for line in log if line.startswith("Layers: not compiled")]
    try:
        actor = packing_actor(model, offload=True)
    except ValueError:
        return compiled, graphs(), "refused", *reasons
    with tiles_of(13):
        return compiled, graphs(), compare(actor, *expected), *reasons


def check_zero3(model_type):
    quiet()
    model, stock = build(model_type)
    check_gradients(packing_actor(model), stock, TOLERANCE)


def main():
    quiet()
    rows = {}
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            row = examine(model_type)
        except Exception as error:
            row = (f"WRONG: {error!r:.300}",)
        if row is not None:
            rows[model_type] = row
            print(model_type, *row, sep=" | ", flush=True)
    failures = run_cases({name: partial(check_zero3, name) for name in rows}, 2, **ON_THE_CPU)
    if wrong := [name for name, row in rows.items() if "WRONG" in str(row) or failures.get(name)]:
        sys.exit(f"Wrong: {wrong}")


if __name__ == "__main__":
    main()
