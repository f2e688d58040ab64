"""The folders that release 0.1.0 wrote still load, score, train and save. write_fixtures.py made them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from openrlhf_actor import Actor

from .recorded import FIXTURES, assert_close, batch, recorded

WHOLE = ["untied", "tied", "experts", "merged"]
MODES = {"padded": {}, "packed": {"packing_samples": True}, "shared": {"packing_samples": True, "share_prefixes": True}}


@pytest.fixture(autouse=True)
def among_the_folders(tmp_path, monkeypatch):
    """The adapter names its base model by a relative path. A test may overwrite this copy."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "fixtures"))


def tensors_in(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return load_file(file)


def assert_equal(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def log_probs_of(actor):
    sequences, mask = batch()
    return actor(sequences, attention_mask=mask, return_logprobs=True)


@pytest.mark.parametrize("folder", ["untied", "tied", "merged"])
def test_every_tensor_of_a_model_is_loaded(folder):
    model = Actor(folder, bf16=False).model
    assert_equal(dict(model.named_parameters()), tensors_in(folder))
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (folder != "untied")


def test_every_expert_is_loaded():
    """The file has a matrix for each expert, and the model has them fused."""
    got = dict(Actor("experts", bf16=False).model.named_parameters())
    assert_equal(got, dict(AutoModelForCausalLM.from_pretrained("experts").named_parameters()))
    assert_equal(*(torch.cat([t.flatten() for t in d.values()]).sort().values for d in (got, tensors_in("experts"))))


def test_every_tensor_of_an_adapter_and_its_base_is_loaded():
    trained, frozen = {}, {}
    for name, parameter in Actor("adapter", bf16=False).model.named_parameters():
        if parameter.requires_grad:
            trained[name.replace(".default", "")] = parameter
        else:
            frozen[name.removeprefix("base_model.model.").replace(".base_layer", "")] = parameter
    assert_equal(trained, tensors_in("adapter"))
    assert_equal(frozen, tensors_in("tied"))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("folder", [*WHOLE, "adapter"])
def test_scores_are_the_recorded_ones(folder, mode):
    (sequences, mask), actor = batch(), Actor(folder, bf16=False, **MODES[mode])
    log_probs, output = actor(sequences, None, mask, return_output=True, return_logprobs=True, return_entropy=True)
    assert_close(log_probs, recorded(folder))
    assert_close(output.entropy, recorded(folder, "entropy"))


@pytest.mark.parametrize("folder", [*WHOLE, "adapter"])
def test_saving_again_writes_the_same_files_and_tensors(folder):
    Actor(folder, bf16=False).save_pretrained("again")
    assert {path.name for path in Path("again").iterdir()} >= {path.name for path in Path(folder).iterdir()}
    assert_equal(tensors_in("again"), tensors_in(folder))


def test_the_adapter_merges_into_the_same_weights():
    actor = Actor("adapter", bf16=False)
    actor.save_pretrained("again", merge=True)
    for got in tensors_in("again"), dict(actor.inference_weights(torch.float32)):
        torch.testing.assert_close(got, tensors_in("merged"), atol=1e-6, rtol=0)


def test_the_reference_of_the_adapter_is_its_base():
    actor = Actor("adapter", bf16=False)
    with actor.reference():
        assert_close(log_probs_of(actor), recorded("tied"))
    assert_close(log_probs_of(actor), recorded("adapter"))


def test_an_adapter_with_an_absolute_base_path_loads_from_anywhere(tmp_path, monkeypatch):
    """That is the path which release 0.1.0 records for a base model that it loaded itself."""
    file = Path("adapter/adapter_config.json").resolve()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": str(Path("tied").resolve())}))
    monkeypatch.chdir(tmp_path)
    assert_close(log_probs_of(Actor(file.parent, bf16=False)), recorded("adapter"))


@pytest.mark.parametrize(
    "options",
    [{}, {"packing_samples": True, "lora_rank": 2, "lora_alpha": 4, "target_modules": ["q_proj", "down_proj"]}],
    ids=["as it is", "packed, with its first options"],
)
def test_the_adapter_resumes_training_and_saves_over_itself(options):
    actor, before = Actor("adapter", bf16=False, **options).train(), tensors_in("adapter")
    stock = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("tied"), "adapter", is_trainable=True)
    sequences, mask = batch()
    (-log_probs_of(actor).sum()).backward()
    for ids in (row[real][None] for row, real in zip(sequences, mask.bool(), strict=True)):
        torch.nn.functional.cross_entropy(stock(input_ids=ids).logits[0, :-1], ids[0, 1:], reduction="sum").backward()
    for model in actor, stock:
        torch.optim.SGD(model.parameters(), lr=0.01).step()

    actor.save_pretrained("adapter")
    after = tensors_in("adapter")
    want = {name.replace(".default", ""): p for name, p in stock.named_parameters() if p.requires_grad}
    torch.testing.assert_close(after, want, atol=1e-6, rtol=0)
    assert all((after[name] - before[name]).abs().max() > 1e-3 for name in before)
    assert_close(log_probs_of(Actor("adapter", bf16=False)), log_probs_of(actor))
