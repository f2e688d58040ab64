"""However an Actor was built, a save reloads to the same scores, or raises and leaves the folder as it was.

SAVE_EXAMPLES=2000 makes this a long test.
"""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, event, given, settings
from hypothesis import strategies as st
from peft import get_peft_model, inject_adapter_in_model
from transformers import AutoModelForCausalLM

from openrlhf_actor import Actor

from ..loading.helpers import saved
from ..tiny import VOCABULARY, tiny_model
from .test_reloading import BASE_FOLDER, lora, trained

EXAMPLES = int(os.environ.get("SAVE_EXAMPLES", 50))
ADAPTERS = {
    "plain": {},
    "ends": {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
    "trained head": {"modules_to_save": ["lm_head"]},
    "tokens": {"trainable_token_indices": [5, 9]},
    "dora": {"use_dora": True},
    "biases": {"bias": "all"},
}


@dataclass
class Job:
    family: str
    tied: bool
    source: str
    override: bool
    change: str | None  # of the base model
    added_tokens: int
    pads: bool  # with the last token
    attach: str | None  # the adapter
    adapter: str
    merge: bool
    earlier: str | None  # the checkpoint in the folder

    @property
    def saves_adapter(self):
        return self.attach is not None and not self.merge

    @property
    def may_be_refused(self):
        is_stale = self.change in LATE_EDITS and (not self.saves_adapter or self.source == "no folder")
        is_stale = is_stale or self.change == "replaced module"
        is_stale = is_stale or (
            self.saves_adapter and (self.tied, self.change, self.adapter) == (True, "untie", "tokens")
        )
        is_other_kind = self.earlier == "other kind"
        return is_stale or is_other_kind or (self.saves_adapter and self.attach == "two active")


LATE_EDITS = ["late config edit", "late boolean edit"]
CHANGES = [None, "finetune", "merge", "one row", "embedding row", "untie", "replaced module", *LATE_EDITS]
ATTACH = [None, "option", "peft", "named", "injected", "add_adapter", "second of two", "two active", "merged in place"]
jobs = st.builds(
    Job,
    family=st.sampled_from(["llama", "qwen2", "qwen3_moe"]),
    tied=st.booleans(),
    source=st.sampled_from(["folder", "built", "no folder"]),
    override=st.booleans(),
    change=st.none() | st.sampled_from(CHANGES),
    added_tokens=st.sampled_from([0, 0, 3]),
    pads=st.booleans(),
    attach=st.sampled_from(ATTACH),
    adapter=st.sampled_from(list(ADAPTERS)),
    merge=st.sampled_from([False, False, True]),
    earlier=st.sampled_from([None, None, "same kind", "same kind", "same kind", "other kind"]),
)


def base_of(job, folder):
    """Returns the model, which has an adapter already if the Actor's options were to add it as it loads."""
    overrides = {"rms_norm_eps": 0.05} if job.override else {}
    if job.source == "no folder":
        return tiny_model(job.family, tie_word_embeddings=job.tied, **overrides)
    saved(folder, job.family, tie_word_embeddings=job.tied)
    if job.source == "built":
        return AutoModelForCausalLM.from_pretrained(folder, **overrides)
    rank = 4 * (job.attach == "option" and job.change not in ("finetune", "merge"))
    return Actor(folder, bf16=False, lora_rank=rank, target_modules=["q_proj"], model_kwargs=overrides).model


@torch.no_grad()
def change(job, model):
    if job.added_tokens:
        model.resize_token_embeddings(VOCABULARY + job.added_tokens, mean_resizing=False)
    if job.pads:
        model.config.pad_token_id = VOCABULARY + job.added_tokens - 1
    if job.change == "finetune":
        trained(model)
    elif job.change == "merge":
        trained(get_peft_model(model, lora())).merge_and_unload().requires_grad_()
    elif job.change == "one row":
        model.get_decoder().layers[1].self_attn.o_proj.weight.data[3] += 0.5
    elif job.change == "embedding row":
        model.get_input_embeddings().weight.data[5] += 0.5
    elif job.change == "untie":
        head = model.get_output_embeddings()
        head.weight = torch.nn.Parameter(head.weight * 1.5, head.weight.requires_grad)
    elif job.change == "late config edit":
        model.config.hidden_act = "relu"
    elif job.change == "late boolean edit":
        name = "norm_topk_prob" if job.family == "qwen3_moe" else "mlp_bias"
        setattr(model.config, name, not getattr(model.config, name, False))
    elif job.change == "replaced module":
        model.get_decoder().norm = torch.nn.LayerNorm(model.config.hidden_size, bias=False).requires_grad_(False)


def attach(job, model):
    config = lora(**ADAPTERS[job.adapter])
    if job.attach is None or hasattr(model, "peft_config"):
        return model
    if job.attach == "option":
        return Actor(model, lora_rank=4, target_modules=["q_proj"]).model
    if job.attach == "injected":
        return inject_adapter_in_model(config, model)
    if job.attach == "add_adapter":
        model.add_adapter(config, "policy")
        return model
    if job.attach not in ("second of two", "two active"):
        return get_peft_model(model, config, "policy" if job.attach == "named" else "default")
    model = trained(get_peft_model(model, lora(target_modules=["q_proj", "k_proj"])))
    model.add_adapter("policy", config if job.attach == "second of two" else lora())
    model.set_adapter("policy")
    if job.attach == "two active":
        model.base_model.set_adapter(["default", "policy"])
    return model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")} if folder.exists() else None


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(jobs)
def test_a_save_reloads_to_the_same_scores_or_writes_nothing(job):
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as root:
        out = Path(root, "out")
        if job.earlier:
            rank = 2 * (job.saves_adapter == (job.earlier == "same kind"))
            folder = saved(Path(root, "earlier"), layers=1)
            Actor(folder, lora_rank=rank, model_kwargs={"rms_norm_eps": 0.3}).save_pretrained(out)
        model = base_of(job, Path(root, "base"))
        change(job, model)
        model = attach(job, model)
        model = trained(model) if job.attach else model
        if job.attach == "merged in place" and job.adapter not in ("ends", "tokens"):  # peft would write a tied weight
            model.merge_adapter()

        before = contents(out)
        try:
            Actor(model).save_pretrained(out, job.merge)
        except (ValueError, FileExistsError):
            event("refused")
            if not job.may_be_refused:
                raise
            assert contents(out) == before
            return

        ids = torch.tensor([[5, 9, VOCABULARY + job.added_tokens - 1, 40, 5, 77, 3]])
        with torch.no_grad():
            want = model(input_ids=ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]).T
            got = Actor(out, bf16=False)(ids, return_logprobs=True)
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
        if job.source != "no folder" and job.change in (None, "embedding row", *LATE_EDITS):
            assert not (out / BASE_FOLDER).exists()
