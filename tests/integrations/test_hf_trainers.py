"""docs/trainers.md in one process. Its cases on two ranks are in test_openrlhf.py."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers.integrations.deepspeed import HfDeepSpeedConfig

from openrlhf_actor import Actor

from ..loading.helpers import saved, stock
from ..tiny import tiny_model
from ..weights.folders import model_of, tensors_in, write_as_published
from .hf_trainers import (
    arguments,
    assert_accelerate_matches_stock,
    check_accelerate,
    check_trainer,
    check_trainer_against_stock,
    dataset,
    documented,
    new_run,
)

CASES = {
    "experts": ("mixtral", {}),
    "tied, lora, autocast": ("llama", {"lora_rank": 4, "lora_dropout": 0.2, "bf16": True}),
}


@pytest.mark.parametrize("check", [check_trainer, check_accelerate])
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_uninterrupted_one(check, case, tmp_path):
    family, options = CASES[case]
    check(saved(tmp_path / "base", family, layers=1, tie_word_embeddings=family == "llama"), tmp_path, **options)


def test_the_trainer_resumes_a_checkpoint_in_another_layout_and_only_if_the_actor_loaded_it(tmp_path):
    base, checkpoint = tmp_path / "base", str(tmp_path / "whole" / "checkpoint-2")
    write_as_published(model_of("qwen3_vl_moe", layers=1, num_local_experts=4), base)
    for name, start in ("whole", None), ("resumed", checkpoint):
        with new_run():
            documented()["train_with_trainer"](base, dataset(), arguments(tmp_path / name), start, bf16=False)
    torch.testing.assert_close(tensors_in(tmp_path / "resumed"), tensors_in(tmp_path / "whole"), atol=0, rtol=0)
    with new_run(), pytest.raises(ValueError, match="build the Actor from it"):
        trainer = documented()["ActorTrainer"](Actor(base), args=arguments(tmp_path / "whole"), train_dataset=dataset())
        trainer.train(resume_from_checkpoint=True)


def test_the_trainers_wrapper_for_several_gpus_in_one_process_is_refused():
    actor = Actor(tiny_model(), packing_samples=True)
    actor.model = torch.nn.DataParallel(actor.model)
    actor.model.device_ids = [0, 1]
    with pytest.raises(ValueError, match=r"nn\.DataParallel.*torchrun"):
        actor(torch.arange(3, 9)[None], return_logprobs=True)


def test_an_adapter_that_needs_whole_weights_is_refused_under_a_trainers_zero3(tmp_path):
    get_peft_model(stock(saved(tmp_path / "base")), LoraConfig(use_dora=True)).save_pretrained(tmp_path / "dora")
    with new_run(), pytest.raises(ValueError, match=r"use_dora=True.*use stage 2"):
        _held = HfDeepSpeedConfig({"zero_optimization": {"stage": 3}})  # as `TrainingArguments` registers it
        Actor(tmp_path / "dora")


def test_both_train_as_they_train_the_stock_model(tmp_path):
    base = saved(tmp_path / "base", layers=1, tie_word_embeddings=True)
    check_trainer_against_stock(base, tmp_path)
    check_accelerate(base, tmp_path)
    assert_accelerate_matches_stock(base, tmp_path, ranks=1)
