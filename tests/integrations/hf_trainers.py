"""Runs the code of docs/trainers.md, in one process or on several ranks."""

import os
import re
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from transformers import Trainer, TrainingArguments, set_seed
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from openrlhf_actor import Actor

from ..distributed.engines import ds_config
from ..distributed.training import Recipe, shared_checkpoint
from ..loading.helpers import assert_same_scores, stock
from ..tiny import VOCABULARY
from ..weights.folders import tensors_in

PAGE = Path(__file__).parents[2] / "docs" / "trainers.md"


@cache
def documented():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), names)
    return names


def dataset():
    """Samples of different lengths, whose prompts are not labelled."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(2, VOCABULARY, (n,), generator=generator).tolist() for n in (5, 12, 7, 9, 14, 4, 8, 11)]
    return [{"input_ids": row, "labels": [-100, -100, *row[2:]]} for row in rows]


def padded(samples):
    ids, labels = ([torch.tensor(sample[key]) for sample in samples] for key in ("input_ids", "labels"))
    ids = pad_sequence(ids, batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": pad_sequence(labels, True, -100)}


@contextmanager
def new_run():
    """accelerate keeps its settings for the whole process."""
    set_seed(0)
    try:
        yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        unset_hf_deepspeed_config()


def arguments(folder, **options):
    """By default SGD, which unlike Adam shows a gradient of the wrong size."""
    return TrainingArguments(
        folder,
        **{"optim": "sgd", "learning_rate": 0.05, **options},
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_steps=3,
        save_steps=1,
        max_grad_norm=0,
        ddp_find_unused_parameters=False,
        use_cpu=True,
        disable_tqdm=True,
    )


def assert_resumed(whole, resumed, base):
    got, want = tensors_in(resumed), tensors_in(whole)
    torch.testing.assert_close(got, want, atol=0, rtol=0)
    start = tensors_in(base)
    assert all(not torch.equal(tensor, start.get(name, tensor * 0)) for name, tensor in want.items())
    adapter = resumed if (resumed / "adapter_config.json").exists() else None
    assert_same_scores(Actor(resumed, bf16=False), stock(base if adapter else resumed, adapter))


def check_trainer(base, folder, bf16=False, **options):
    for name, checkpoint in ("whole", None), ("resumed", str(folder / "whole" / "checkpoint-1")):
        with new_run():
            args = arguments(folder / name, bf16=bf16, optim="adamw_torch", learning_rate=1e-3)
            trainer = documented()["train_with_trainer"](base, dataset(), args, checkpoint, bf16=False, **options)
            assert trainer.model.get_decoder().layers[0].gradient_checkpointing
            assert isinstance(trainer.actor.model, DistributedDataParallel) == dist.is_initialized()
    assert_resumed(folder / "whole", folder / "resumed", base)


def check_trainer_against_stock(base, folder):
    with new_run():
        ours = documented()["train_with_trainer"](base, dataset(), arguments(folder / "ours"), bf16=False)
        loss = ours.evaluate(dataset())["eval_loss"]
    with new_run():
        theirs = Trainer(stock(base), arguments(folder / "stock"), padded, dataset())
        theirs.train()
        torch.testing.assert_close(loss, theirs.evaluate(dataset())["eval_loss"], atol=1e-5, rtol=0)
    torch.testing.assert_close(stock(folder / "ours").state_dict(), theirs.model.state_dict(), atol=1e-5, rtol=0)
    assert "lm_head.weight" not in tensors_in(folder / "ours")


def check_accelerate(base, folder, bf16=False, **options):
    for resume_at in 0, 1:
        with new_run():
            accelerator = Accelerator(cpu=True, mixed_precision="bf16" if bf16 else "no")
            documented()["train_with_accelerate"](
                accelerator, base, dataset(), folder, 2, resume_at, bf16=False, **options
            )
            if accelerator.is_main_process and not resume_at:
                (folder / "final").rename(folder / "whole")
            accelerator.wait_for_everyone()
    assert_resumed(folder / "whole", folder / "final", base)


def assert_accelerate_matches_stock(base, folder, ranks):
    model, samples = stock(base), dataset()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    for start in 2 * [*range(0, len(samples), 2 * ranks)]:
        model(**padded(samples[start : start + 2 * ranks])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(stock(folder / "final").state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def check_with_the_deepspeed_plugin(folder):
    """`TrainingArguments` has the weights partitioned as they load, which hides that these files untie the head."""
    import deepspeed

    base, _ = shared_checkpoint(folder, Recipe(tied=True), layers=1)
    if dist.get_rank() == 0:
        tensors = {name: tensor.clone() for name, tensor in tensors_in(base).items()}
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
        save_file(tensors, base / "model.safetensors", {"format": "pt"})
    dist.barrier()
    config = ds_config("zero3", train_micro_batch_size_per_gpu="auto", gradient_accumulation_steps="auto")
    with mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank()), LOCAL_WORLD_SIZE="2"):
        deepspeed.init_distributed("gloo")  # accelerate does it only for a GPU
        with new_run():
            theirs = Trainer(stock(base), arguments(folder / "stock"), padded, dataset())
            theirs.train()
        for name, checkpoint in ("whole", None), ("resumed", str(folder / "whole" / "checkpoint-1")):
            with new_run():
                args = arguments(folder / name, deepspeed=config)
                ours = documented()["train_with_trainer"](base, dataset(), args, checkpoint, bf16=False)
                assert all(hasattr(p, "ds_id") for p in ours.actor.parameters())
            got = stock(folder / name).state_dict()
            torch.testing.assert_close(got, theirs.model.state_dict(), atol=1e-5, rtol=0)


def check_under_ddp(folder):
    base, _ = shared_checkpoint(folder, Recipe(tied=True), layers=1)
    # transformers 5.17 loads the optimizer onto "cpu:0", which PyTorch refuses.
    on_the_cpu = mock.patch("torch.serialization.default_restore_location", lambda storage, _: storage)
    with mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank()), LOCAL_WORLD_SIZE="2"), on_the_cpu:
        check_trainer(base, folder / "trainer")
        check_trainer_against_stock(base, folder)
        check_accelerate(base, folder / "accelerate")
    assert_accelerate_matches_stock(base, folder / "accelerate", ranks=2)
