"""Hybrid models with every feature at once, on two ranks."""

from dataclasses import replace
from functools import partial

import pytest

from ..compiling import counting_graphs, without_code_generation
from ..hybrids import long_run
from ..oracle import logged
from ..ranks import ON_THE_CPU, run_in_folders, selected
from .test_compiled import RING, check_offloaded
from .training import Recipe, check_training

pytestmark = long_run
SHARED = {"packing_samples": True, "share_prefixes": True}
QWEN = replace(RING, family="qwen3_5_text")
LORA = ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"]


def check_compiled(engine, recipe, folder):
    with without_code_generation("cpu"), logged() as log, counting_graphs() as graphs:
        check_training(engine, recipe, folder, after_steps=False)
    assert "Layers: compiled, with one graph for each kind of layer." in log
    assert not any(line.startswith("Layers: not compiled") for line in log)
    assert ("Layers: ZeRO-3 gathers each of 2 whole." in log) == ("zero3" in engine)
    assert graphs() <= (4 if recipe.lora else 2)  # two kinds of layer, in training and as the reference


CASES = {
    "zero3, compiled, ring": partial(check_compiled, "tight zero3", QWEN),
    "zero3, compiled, ring, lora": partial(check_compiled, "tight zero3", replace(QWEN, lora=LORA)),
    "zero3, compiled, not checkpointed": partial(check_compiled, "tight zero3", replace(QWEN, checkpointing=None)),
    "zero3, offload": partial(check_offloaded, "tight zero3", replace(QWEN, ring=False)),
    "zero3, ring, experts": partial(check_training, "tight zero3", Recipe("qwen3_next", ring=True, options=SHARED)),
    **{
        f"zero3, compiled, ring, lora, {family}": partial(
            check_compiled, "tight zero3", replace(QWEN, family=family, lora=["out_proj", "q_proj"])
        )
        for family in ("qwen3_5_moe_text", "qwen3_next")
    },
    "fsdp2, compiled, ring": partial(check_compiled, "fsdp2", QWEN),
    "fsdp1, lora": partial(check_training, "fsdp1", Recipe("qwen3_5_text", lora=LORA, options=SHARED)),
}


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_in_folders(selected(CASES, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
