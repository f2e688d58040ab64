"""The names and signatures of release 0.1.0. A later release may add to them, and may change none."""

import importlib
import inspect
import json
import runpy
import sys
from functools import reduce
from unittest import mock

import pytest
import torch

import openrlhf_actor
from openrlhf_actor import LogProbs, Rollout, integrations

EXPORTS = {
    "openrlhf_actor": ["Actor", "LogProbs", "Rollout", "linear_logprobs", "logprobs_from_logits", "split_batch"],
    "openrlhf_actor.integrations": ["patch_openrlhf"],
}
SIGNATURES = {
    "Actor.__init__": """self, pretrain_or_model, use_flash_attention_2=False, bf16=True, load_in_4bit=False,
        lora_rank=0, lora_alpha=16, lora_dropout=0, target_modules=None, ds_config=None, device_map=None,
        packing_samples=False, temperature=1.0, use_liger_kernel=False, *, attn_implementation=None, param_dtype=None,
        experts_implementation=None, freeze_visual_encoder=False, share_prefixes=None, max_saved_bytes=4294967296,
        trust_remote_code=False, model_kwargs=None""",
    "Actor.forward": """self, sequences, action_mask=None, attention_mask=None, return_output=False,
        allgather_logits=False, return_logprobs=False, ring_attn_group=None, packed_seq_lens=None, return_entropy=False,
        *, return_logits=False, **mm_inputs""",
    "Actor.generate": """self, input_ids, attention_mask=None, *, max_new_tokens, n=1, do_sample=True, temperature=None,
        top_k=None, top_p=None, eos_token_id=None, pad_token_id=None, pad_to_max=False""",
    "Actor.reference": "self",
    "Actor.save_pretrained": "self, folder, merge=False",
    "Actor.inference_weights": "self, dtype=None",
    "Actor.gradient_checkpointing_enable": "self, gradient_checkpointing_kwargs=None, *, keep_layers=0",
    "Actor.gradient_checkpointing_disable": "self",
    "Actor.print_trainable_parameters": "self",
    "linear_logprobs": """hidden, weight, labels, *, bias=None, temperature=1.0, logit_scale=1.0, softcap=None,
        return_entropy=False, max_saved_bytes=4294967296""",
    "logprobs_from_logits": "logits, labels, *, temperature=1.0, return_entropy=False",
    "split_batch": "sequences, attention_mask=None, *, max_tokens, shared=False, group=None",
    "integrations.patch_openrlhf": "*, trust_remote_code=False",
}


def released_part(function, released):
    """The signature of `function` as text, less its annotations and the optional keywords that `released` lacks."""
    names = {argument.split("=")[0].strip(" *") for argument in released.split(",")}

    def is_addition(p):
        optional_keyword = p.kind is p.VAR_KEYWORD or (p.kind is p.KEYWORD_ONLY and p.default is not p.empty)
        return optional_keyword and p.name not in names

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters if not is_addition(p)]))[1:-1]


@pytest.mark.parametrize("module", EXPORTS)
def test_exports(module):
    package = importlib.import_module(module)
    for name in EXPORTS[module]:
        assert name in package.__all__
        assert callable(getattr(package, name))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    function, released = reduce(getattr, name.split("."), openrlhf_actor), " ".join(SIGNATURES[name].split())
    assert released_part(function, released) == released


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda a, b=1, *, c=2: None, True),
        (lambda a, b=1, *, new=0, c=2, **more: None, True),
        (lambda a, b=1, new=0, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda a, b=True, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, b=1, **more: None, False),
    ],
)
def test_only_optional_keywords_may_be_added(later, compatible):
    released = "a, b=1, *, c=2"
    assert (released_part(later, released) == released) == compatible


@pytest.mark.parametrize(
    ("kind", "fields"),
    [(LogProbs, ("log_probs", "entropy")), (Rollout, ("sequences", "attention_mask", "action_mask"))],
    ids=["LogProbs", "Rollout"],
)
def test_named_tuples(kind, fields):
    values = {name: torch.tensor([[index]]) for index, name in enumerate(fields)}
    assert kind._fields == fields
    for made in kind(*values.values()), kind(**values), kind._make(values.values()):
        assert isinstance(made, tuple)
        assert made == tuple(values.values())
        assert list(made._asdict().items()) == list(values.items())
        assert all(getattr(made, name) is value for name, value in values.items())
        assert made._replace(**{fields[0]: None}) == (None, *made[1:])


def test_position_ids_of_a_rollout():
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0]])
    rollout = Rollout(torch.zeros_like(mask), mask, mask[:, 3:].bool())
    torch.testing.assert_close(rollout.position_ids, torch.tensor([[0, 0, 0, 1, 2], [0, 1, 2, 2, 2]]))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize(
    ("command", "trusted", "passed_on"),
    [
        ("trainer", False, []),
        ("--trust-remote-code trainer --lr 1 -h", True, ["--lr", "1", "-h"]),
        ("trainer --trust-remote-code", False, ["--trust-remote-code"]),
        ("--local_rank=3 trainer --lr=1", False, ["--local_rank=3", "--lr=1"]),
        ("--local_rank 3 --trust-remote-code trainer", True, ["--local_rank=3"]),
    ],
)
def test_launcher_flags(command, trusted, passed_on, tmp_path, monkeypatch, capsys):
    (tmp_path / "trainer.py").write_text("import json, sys; print(json.dumps([__name__, *sys.argv[1:]]))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["launcher", *command.split()])
    patch = mock.create_autospec(integrations.patch_openrlhf)
    for module in sys.modules[integrations.patch_openrlhf.__module__], integrations:
        monkeypatch.setattr(module, "patch_openrlhf", patch)

    runpy.run_module("openrlhf_actor.integrations", run_name="__main__")
    patch.assert_called_once()
    assert patch.call_args.kwargs["trust_remote_code"] is trusted
    assert json.loads(capsys.readouterr().out) == ["__main__", *passed_on]
