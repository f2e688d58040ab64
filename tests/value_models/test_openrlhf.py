"""Against the value models of the published OpenRLHF 0.11.2, through the folders that each side saves."""

import importlib
import sys
from unittest import mock

import pytest
import torch
from peft import PeftModel

from openrlhf_actor import Critic, RewardModel

from ..integrations import stand_ins
from ..integrations.calls import batch
from ..loading.helpers import stir_adapter
from ..oracle import MODES, gradient_error, gradients
from .oracle import saved_classifier

KINDS = {Critic: "critic", RewardModel: "reward"}


@pytest.fixture(scope="module")
def theirs():
    """Loads OpenRLHF's counterpart of a class, in fp32. Neither it nor its stand-ins stay imported."""
    pytest.importorskip("deepspeed")  # it looks for the real packages, so it comes first
    before = set(sys.modules)
    stand_ins.install()
    added = sys.modules.keys() - before
    try:
        build = importlib.import_module("openrlhf.models").get_llm_for_sequence_regression
    finally:
        for name in added:
            del sys.modules[name]

    def load(kind, folder, **options):
        return build(str(folder), KINDS[kind], attn_implementation="eager", **options).eval()

    with mock.patch("openrlhf.utils.utils.convert_to_torch_dtype", lambda _: torch.float32):
        yield load
    for name in [name for name in sys.modules.keys() - before if name.partition(".")[0] == "openrlhf"]:
        del sys.modules[name]


def save_as_their_strategy(model, folder):
    model.save_pretrained(folder, state_dict=model.state_dict())
    model.config.to_json_file(folder / "config.json")
    return folder


def call(kind, model):
    """As their trainers do."""
    sequences, mask = batch(left=True)
    options = {"attention_mask": mask, "return_output": True, "ring_attn_group": None, "packed_seq_lens": None}
    if kind is Critic:
        return model(sequences, action_mask=mask[:, -9:].bool(), **options)[0]
    return model(sequences, pad_sequence=True, **options)[0]


def assert_same(ours, their_model, backward=True):
    got, want = call(type(ours), ours), call(type(ours), their_model)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    if backward:
        assert gradient_error(gradients(ours.model, got), gradients(their_model, want)) < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_their_folder_gives_their_values_and_gradients(kind, theirs, language_model, tmp_path):
    model = theirs(kind, language_model, init_value_head=True, value_head_prefix="value_head", normalize_reward=True)
    vars(model.config).update(mean=0.25, std=0.5, value_head_prefix="value_head")  # as their reward trainer does
    model.mean[0], model.std[0] = 0.25, 0.5
    ours = kind(save_as_their_strategy(model, tmp_path), bf16=False, normalize_reward=True, **MODES["shared"])
    assert (ours.mean, ours.std, ours.value_head_prefix) == (model.mean, model.std, "value_head")
    assert_same(ours, model)
    assert_same(ours.train(), model.train())


@pytest.mark.parametrize("how", ["whole", "by their strategy", "adapter", "merged", "experts"])
def test_they_load_our_folder(how, theirs, language_model, tmp_path):
    base = saved_classifier(tmp_path / "base", "qwen3_moe") if how == "experts" else language_model
    lora = {"lora_rank": 2, "target_modules": "all-linear"} if how in ("adapter", "merged") else {}
    ours = RewardModel(base, bf16=False, init_value_head=True, packing_samples=True, **lora)
    stir_adapter(ours.model)
    ours.mean, ours.std = 0.25, 0.5
    if how == "by their strategy":
        save_as_their_strategy(ours.model, tmp_path / "out")
    else:
        ours.save_pretrained(tmp_path / "out", merge=how == "merged")
    if how == "adapter":  # their loader takes no adapter's folder, not even its own
        model = PeftModel.from_pretrained(theirs(RewardModel, base), tmp_path / "out").merge_and_unload()
    else:
        model = theirs(RewardModel, tmp_path / "out")
        assert (model.config.mean, model.config.std) == (0.25, 0.5)
    assert_same(ours, model, backward=not lora)


@pytest.mark.parametrize("targets", [["q_proj"], "all-linear"], ids=["frozen head", "adapted head"])
def test_we_load_their_adapter(targets, theirs, trained, tmp_path):
    model = stir_adapter(theirs(Critic, trained, lora_rank=2, target_modules=targets))
    ours = Critic(save_as_their_strategy(model, tmp_path), bf16=False)
    assert_same(ours, model, backward=targets == "all-linear")
    ours.mean = 0.5
    ours.save_pretrained(tmp_path)
    again = Critic(tmp_path, bf16=False)
    assert again.mean == 0.5
    assert_same(again, model, backward=False)
