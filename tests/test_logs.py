"""What the `openrlhf_actor` logger says."""

import re

import pytest
import torch

from openrlhf_actor import Actor

from .oracle import logged, ragged_batch, scores
from .tiny import tiny_model


def about(topic, log):
    return [line for line in log if line.startswith(topic)]


def test_each_actor_says_everything_once():
    for _ in range(2):
        with logged() as log:
            options = {"lora_rank": 2, "target_modules": ["q_proj"], "compile_layers": False}
            actor = Actor(tiny_model("mixtral"), packing_samples=True, **options).train()
            actor.gradient_checkpointing_enable(keep_layers=1)
            for rows in 6, 3, 2:
                scores(actor, *(t[:rows] for t in ragged_batch())).sum().backward()
        assert log == [
            "Layers: attention runs over packed segments.",
            "Layers: 2 have an adapter.",
            "Layers: 2 adapters compute in their layer's type.",
            "Layers: norms and MLPs run transformers' code, not Liger's faster kernels: "
            "they need use_liger_kernel=True and a GPU.",
            "Layers: not compiled: compile_layers=False.",
            "Layers: ZeRO-3 would gather each of 2 blocks of experts whole.",
            "Layers: the output layer takes the Actor's requests.",
            "Layers: recomputed in backward, but for the last 1.",
            "Head: fused, with no logits.",
            "Attention kernel: plain PyTorch. Not flash-attn 4 or flash-attn 3 or PyTorch's built-in FlashAttention "
            "or flash-attn 2: it cannot run torch.float32 on cpu.",
        ]


def test_logging_that_is_set_up_late_misses_nothing():
    actor = Actor(tiny_model("gpt2", "sdpa"))
    scores(actor, *ragged_batch())
    with logged() as log:
        scores(actor, *ragged_batch())
    assert "do not support this model" in about("Layers", log)[0]
    assert re.search("transformers' 'sdpa'.*packing_samples=True", *about("Attention", log))
    assert about("Head", log) == ["Head: fused, with no logits."]


def scale_by_token(model):
    forward = model.forward
    model.forward = lambda **inputs: type(out := forward(**inputs))(logits=out.logits * torch.linspace(1, 2, 131))


@pytest.mark.parametrize(
    ("options", "change", "call", "message"),
    [
        ({"lora_rank": 2, "target_modules": ["lm_head"]}, None, {}, r"logits of the scored rows.*peft.*nn\.Linear"),
        ({}, None, {"return_logits": True}, "full logits.*asked for"),
        ({}, lambda model: model.lm_head.register_forward_hook(lambda *_: None), {}, "full logits.*hook on the output"),
        (
            {},
            lambda m: m.register_forward_hook(lambda _, a, o: {"logits": -o.logits}),
            {},
            "full logits.*uses the logits",
        ),
        ({}, scale_by_token, {}, "full logits.*more to its output layer's result"),
    ],
)
def test_a_slower_head_says_why(options, change, call, message):
    actor = Actor(tiny_model(), **options)
    if change:
        change(actor.model)
    with logged() as log:
        scores(actor, *ragged_batch(), **call)
    [line] = about("Head", log)
    assert re.match(f"Head: {message}", line)
