"""Stop strings, the progress bar, and the manual's conversation of several turns."""

import pickle
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from openrlhf_actor import Actor
from openrlhf_actor.rollout import engine

from ..tiny import twin_models
from .oracle import assert_log_probs, on_path, ragged_prompts

PIECES = ["a", "b", "ab", "▁a", "▁b", "</", "s>", "<0xC3>", "<0xA9>", "c▁"]  # the two bytes make "é"


def tokenizer():
    """Like SentencePiece, it drops the space that a text starts with."""
    pieces = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(PIECES)}, "a"))
    pieces.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return PreTrainedTokenizerFast(tokenizer_object=pieces)


@pytest.mark.parametrize(("path", "steps"), [("engine", 1), ("engine", 8), ("loop", 1)])
@pytest.mark.parametrize("strings", [["</s>", "bab", "é"], " b"], ids=str)
def test_a_response_ends_with_the_token_that_completes_a_stop_string(path, steps, strings, device):
    model, stock = twin_models(device=device, vocab_size=len(PIECES))
    actor, words = on_path(Actor(model, temperature=3.0), path), tokenizer()
    prompts = torch.tensor([[5, 6, 0], [0, 0, 5]], device=device)  # a string in a prompt, or begun there, ends nothing

    def generate(**options):
        generator = torch.Generator().manual_seed(0)
        return actor.generate(prompts, max_new_tokens=20, n=24, eos_token_id=[], generator=generator, **options)

    free, lengths = generate().sequences[:, 3:], []
    for response in free.tolist():
        texts = [words.decode([0, *response[:length]])[1:] for length in range(21)]
        found = [
            any(string in text for string in ([strings] if isinstance(strings, str) else strings)) for text in texts
        ]
        lengths.append(found.index(True) if True in found else 20)
    with mock.patch.object(engine.Engine, "_steps_between_looks", steps):
        rollout = generate(stop_strings=strings, tokenizer=words, pad_to_max=True)
    assert rollout.action_mask.sum(1).tolist() == lengths and len(set(lengths)) > 8
    assert torch.equal(rollout.sequences[:, 3:][rollout.action_mask], free[rollout.action_mask])
    assert_log_probs(rollout, stock, 3.0)


@pytest.mark.parametrize("path", ["engine", "loop"])
def test_the_bar_is_shown_when_asked_and_ends_full(path, capsys):
    actor = on_path(Actor(twin_models()[0]), path)
    actor.generate(*ragged_prompts(), max_new_tokens=9)
    assert "Sampling" not in capsys.readouterr().err
    rollout = actor.generate(*ragged_prompts(), max_new_tokens=9, n=2, eos_token_id=range(40), progress=True)
    assert re.search(r"Sampling: 100%.* 90/90", capsys.readouterr().err) and not rollout.action_mask.all()
    assert torch.equal(pickle.loads(pickle.dumps(rollout)).log_probs, rollout.log_probs)  # as Ray sends it


def test_the_manuals_turns_carry_their_masks_and_log_probs_forward():
    page = (Path(__file__).parents[2] / "docs" / "rollout.md").read_text()
    [code] = re.findall(r"## Several turns.*?```python\n(.*?)```", page, re.DOTALL)
    model, _ = twin_models()
    model.generation_config.eos_token_id = list(range(3, 9))
    actor, (ids, mask), turns = Actor(model, packing_samples=True), ragged_prompts(), []

    def environment(rollout):
        turns.append(rollout)
        reply = torch.full((len(ids), 3), 9)
        return reply, (torch.arange(3) <= torch.arange(len(ids))[:, None]).long()

    names = {"torch": torch, "actor": actor, "ids": ids, "mask": mask, "environment": environment}
    exec(code, names)
    assert len(turns) == 3 and not all(turn.action_mask.all() for turn in turns)
    for row in range(len(ids)):
        sampled = [turn.sequences[row, -turn.action_mask.shape[1] :][turn.action_mask[row]] for turn in turns]
        assert torch.equal(names["ids"][row][names["actions"][row]], torch.cat(sampled))
    torch.testing.assert_close(names["log_probs"], names["sampled"][:, 1:], atol=1e-4, rtol=0)
