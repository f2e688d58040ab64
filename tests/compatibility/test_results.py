"""What each call of release 0.1.0 returns, and the Actor's attributes. Only public names are used."""

import pytest
import torch
from peft import PeftModel
from transformers import LlamaForCausalLM

from openrlhf_actor import Actor, LogProbs, Rollout, linear_logprobs, logprobs_from_logits, split_batch

from .recorded import FIXTURES, assert_close, batch, recorded

ACTIONS = torch.tensor([[1, 0, 1, 1], [0, 1, 1, 1], [1, 0, 0, 0]])


@pytest.fixture(params=[False, True], ids=["padded", "packed"])
def actor(request):
    return Actor(FIXTURES / "untied", bf16=False, packing_samples=request.param)


def stock_logits():
    """(3, 8, 32), with zeros at padding."""
    model, logits = LlamaForCausalLM.from_pretrained(FIXTURES / "untied"), torch.zeros(3, 8, 32)
    sequences, mask = batch()
    for row, real in enumerate(mask.bool()):
        logits[row, real] = model(input_ids=sequences[row, real][None]).logits[0].detach()
    return logits


def test_attributes():
    plain = Actor(FIXTURES / "untied")
    assert isinstance(plain, torch.nn.Module)
    assert isinstance(plain.model, LlamaForCausalLM)
    assert not plain.model.training
    assert {p.dtype for p in plain.parameters()} == {torch.bfloat16}
    assert list(plain.state_dict()) == [f"model.{name}" for name in plain.model.state_dict()]
    defaults = {"temperature": 1.0, "share_prefixes": None, "max_saved_bytes": 4 << 30, "packing_samples": False}
    assert {name: getattr(plain, name) for name in defaults} == defaults
    assert plain.is_vlm is False

    options = {"temperature": 0.5, "share_prefixes": True, "max_saved_bytes": 7, "packing_samples": True}
    adapted = Actor(FIXTURES / "untied", lora_rank=2, **options)
    assert {name: getattr(adapted, name) for name in options} == options
    assert isinstance(adapted.model, PeftModel)


def test_attributes_may_change_between_calls(actor):
    sequences, mask = batch()
    assert_close(actor(sequences, attention_mask=mask, return_logprobs=True), recorded("untied"))
    actor.temperature, actor.max_saved_bytes, actor.share_prefixes = 0.5, 0, actor.packing_samples
    tempered = (stock_logits()[:, :-1] / 0.5).log_softmax(-1).gather(2, sequences[:, 1:, None])[..., 0]
    assert_close(actor(sequences, attention_mask=mask, return_logprobs=True), tempered * mask[:, 1:] * mask[:, :-1])
    actor.temperature, actor.model = 1.0, Actor(FIXTURES / "tied", bf16=False).model
    assert_close(actor(sequences, attention_mask=mask, return_logprobs=True), recorded("tied"))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32], ids=str)
def test_an_action_mask_gives_the_last_columns(actor, dtype):
    sequences, mask = batch()
    log_probs = actor(sequences, ACTIONS.to(dtype), mask.to(dtype))
    assert_close(log_probs, recorded("untied")[:, -4:] * ACTIONS)
    assert log_probs.requires_grad
    assert not log_probs[ACTIONS == 0].any()


def test_return_output_gives_a_pair(actor):
    sequences, mask = batch()
    pair = actor(sequences, attention_mask=mask, return_logprobs=True, return_output=True)
    assert isinstance(pair, tuple)
    log_probs, output = pair
    assert_close(log_probs, recorded("untied"))
    assert isinstance(output, dict)
    assert not output
    for name, remedy in ("logits", "return_logits=True"), ("entropy", "return_entropy=True"), ("aux_loss", "aux_loss"):
        with pytest.raises(KeyError, match=remedy):
            output[name]
        with pytest.raises(AttributeError, match=remedy):
            getattr(output, name)


def test_entropy_keeps_its_full_width_under_an_action_mask(actor):
    sequences, mask = batch()
    log_probs, output = actor(sequences, ACTIONS, mask, return_output=True, return_entropy=True)
    assert_close(log_probs, recorded("untied")[:, -4:] * ACTIONS)
    assert list(output) == ["entropy"]
    assert output.entropy is output["entropy"]
    assert output.entropy.requires_grad
    assert_close(output.entropy, recorded("untied", "entropy") * torch.nn.functional.pad(ACTIONS, (3, 0)))


@pytest.mark.parametrize("allgather_logits", [False, True])
def test_logits_are_untempered(actor, allgather_logits):
    (sequences, mask), want = batch(), stock_logits()
    if actor.packing_samples and not allgather_logits:
        want = want[mask.bool()][None]
    actor.temperature = 0.5
    options = {"attention_mask": mask, "return_output": True, "allgather_logits": allgather_logits}
    alone = actor(sequences, **options)
    _, beside_log_probs = actor(sequences, ACTIONS, return_logits=True, **options)
    for output in alone, beside_log_probs:
        assert list(output) == ["logits"]
        assert_close(output.logits, want)


def test_a_bf16_model_gives_fp32():
    sequences, mask = batch()
    options = {"return_output": True, "return_entropy": True, "return_logits": True}
    log_probs, output = Actor(FIXTURES / "untied")(sequences, ACTIONS, mask, **options)
    assert log_probs.dtype == output.entropy.dtype == output.logits.dtype == torch.float32


def test_experts_give_an_aux_loss():
    sequences, mask = batch()
    _, output = Actor(FIXTURES / "experts", bf16=False)(sequences, ACTIONS, mask, return_output=True)
    assert list(output) == ["aux_loss"]
    assert output.aux_loss.shape == ()
    assert output.aux_loss.requires_grad


def test_packed_seq_lens_separate_the_samples_of_a_row(actor):
    (sequences, mask), want = batch(), recorded("untied")
    got = actor(sequences[mask.bool()][None], return_logprobs=True, packed_seq_lens=[8, 6, 5])
    assert_close(got, torch.cat([want[0], torch.zeros(1), want[1, 2:], torch.zeros(1), want[2, :4]])[None])


def test_unknown_keywords_raise(actor):
    with pytest.raises(TypeError, match="misspelt"):
        Actor(FIXTURES / "untied", misspelt=True)
    with pytest.raises(TypeError, match="misspelt"):
        actor(batch()[0], return_logprobs=True, misspelt=True)
    with pytest.raises(TypeError, match="misspelt"):
        actor.generate(batch()[0], max_new_tokens=1, misspelt=True)


def test_generate_gives_a_rollout_that_forward_takes(actor):
    rollout = actor.generate(*batch(), max_new_tokens=3, n=2, eos_token_id=[], pad_token_id=0)
    assert isinstance(rollout, Rollout)
    sequences, attention_mask, action_mask = rollout
    assert list(rollout._asdict()) == ["sequences", "attention_mask", "action_mask"]
    assert (sequences.shape, sequences.dtype) == ((6, 11), torch.int64)
    left_padding = torch.tensor([0, 0, 2, 2, 3, 3])[:, None]
    assert_close(attention_mask, (torch.arange(11) >= left_padding).long())
    assert_close(action_mask, torch.ones(6, 3, dtype=torch.bool))
    assert_close(rollout.position_ids, (torch.arange(11) - left_padding).clamp(min=0))
    assert_close(
        actor(**rollout._asdict()), actor(sequences, attention_mask=attention_mask, return_logprobs=True)[:, -3:]
    )


def test_inference_weights_are_named_pairs_in_bf16(actor):
    want = {name: parameter.detach().bfloat16() for name, parameter in actor.model.named_parameters()}
    torch.testing.assert_close(dict(actor.inference_weights()), want, atol=0, rtol=0)


def test_print_trainable_parameters(capsys):
    Actor(FIXTURES / "untied", lora_rank=2, target_modules=["q_proj"]).print_trainable_parameters()
    assert capsys.readouterr().out == "trainable params: 128 || all params: 5,072 || trainable%: 2.5237\n"


@pytest.mark.parametrize("return_entropy", [False, True])
def test_the_operators_give_a_pair(return_entropy):
    hidden, weight, labels = torch.randn(2, 3, 16), torch.randn(32, 16), torch.tensor([[0, 5, -100], [31, 7, 7]])
    logits, scored = hidden @ weight.T, labels != -100
    policy = torch.distributions.Categorical(logits=logits.double())
    for result in (
        linear_logprobs(hidden, weight, labels, return_entropy=return_entropy),
        logprobs_from_logits(logits, labels, return_entropy=return_entropy),
    ):
        assert isinstance(result, LogProbs)
        log_probs, entropy = result
        assert_close(log_probs, policy.log_prob(labels * scored).float() * scored)
        assert_close(entropy, policy.entropy().float() * scored if return_entropy else None)


def test_split_batch_gives_lists_of_rows():
    parts = split_batch(*batch(), max_tokens=8)
    assert isinstance(parts, list)
    assert sorted(parts) == [[0], [1], [2]]
    assert {type(row) for rows in parts for row in rows} == {int}
