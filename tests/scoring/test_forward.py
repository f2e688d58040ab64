"""The contract of `Actor.forward`: what each call returns, and what is refused."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorWithFlattening

from openrlhf_actor import Actor

from ..oracle import MODES, assert_matches, gradient_error, gradients, one_at_a_time, ragged_batch, scores
from ..tiny import VOCABULARY, tiny_model, twin_models


@pytest.fixture(params=MODES)
def options(request):
    return MODES[request.param]


@pytest.fixture
def pair(options, device):
    ours, stock = twin_models("llama", device)
    return Actor(ours, temperature=0.7, **options), stock


def close(got, want):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), want.double(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int32, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [0, 7, 17])
def test_an_action_mask_selects_the_last_columns(pair, dtype, width, device):
    actor, stock = pair
    sequences, mask = ragged_batch(device)
    actions = torch.rand(len(mask), width, device=device) < 0.6
    want = one_at_a_time(stock, sequences, mask, 0.7) * torch.nn.functional.pad(actions, (17 - width, 0))
    close(actor(sequences, actions.to(dtype), mask.to(dtype)), want[0, :, 17 - width :])
    log_probs, output = actor(sequences, actions.to(dtype), mask, return_output=True, return_entropy=True)
    close(output.entropy, want[1])
    assert not log_probs[~actions].any()
    assert not output["entropy"][want[1] == 0].any()


def test_no_attention_mask_means_no_padding(pair, device):
    actor, stock = pair
    sequences, mask = ragged_batch(device)
    close(actor(sequences.int(), return_logprobs=True), one_at_a_time(stock, sequences, mask * 0 + 1, 0.7)[0])


def test_padding_may_hold_any_id(pair, device):
    sequences, mask = ragged_batch(device)
    assert_matches(*pair, (sequences.where(mask == 1, -100), mask))


def test_return_output_alone_builds_no_logits(pair, device):
    actor, _ = pair
    _, output = actor(ragged_batch(device)[0], return_logprobs=True, return_output=True)
    assert not any(name in output for name in ("logits", "entropy", "aux_loss"))
    with pytest.raises(AttributeError, match="return_logits=True"):
        _ = output.logits
    with pytest.raises(KeyError, match="return_logits=True"):
        _ = output["logits"]


def test_logits_are_untempered_and_in_the_documented_order(pair, device):
    actor, stock = pair
    sequences, mask = ragged_batch(device)
    rows = [row[real == 1][None] for row, real in zip(sequences, mask, strict=True) if real.any()]
    plain = torch.cat([stock(row).logits[0] for row in rows])
    output = actor(sequences, attention_mask=mask, return_output=True, return_entropy=True)
    close(output.logits[0] if actor.packing_samples else output.logits[mask == 1], plain)
    close(output.entropy, one_at_a_time(stock, sequences, mask, 0.7)[1])
    whole = actor(sequences, attention_mask=mask, return_output=True, allgather_logits=True).logits
    assert whole.shape == (*mask.shape, VOCABULARY)
    assert not whole[mask == 0].any()
    assert gradient_error(gradients(actor.model, whole[mask == 1]), gradients(stock, plain)) < 1e-4
    assert_matches(actor, stock, return_logits=True)


@pytest.mark.parametrize("padded", [False, True])
def test_packed_seq_lens_keeps_samples_apart(pair, padded, device):
    actor, stock = pair
    row = torch.randint(VOCABULARY, (1, 14), device=device)
    mask = (torch.arange(14, device=device) < (12 if padded else 14))[None]
    lengths = [5, 1, 0, 6 if padded else 8]
    sample = torch.tensor([0] * 5 + [1] + [3] * 8, device=device)
    want = sum(one_at_a_time(stock, row, mask & (sample == i), 0.7) for i in range(4))
    close(scores(actor, row, mask, packed_seq_lens=lengths), want)


def test_rows_from_a_flattening_collator_keep_their_samples_apart(pair, device):
    actor, stock = pair
    samples = torch.randint(VOCABULARY, (5, 7))
    samples[1:, :3] = samples[0, :3]
    rows = [[samples[0, :7], samples[1, :1], samples[2, :6]], [samples[3, :5], samples[4, :6]]]
    flat = [DataCollatorWithFlattening()([{"input_ids": ids.tolist()} for ids in row]) for row in rows]
    sequences, positions = (
        pad_sequence([row[name][0] for row in flat], True, -1).to(device) for name in ("input_ids", "position_ids")
    )
    mask, sample = sequences >= 0, (positions == 0).cumsum(1)
    got = scores(actor, sequences, mask, position_ids=positions)
    want = sum(one_at_a_time(stock, sequences, mask & (sample == i), 0.7) for i in (1, 2, 3))
    close(got, want)
    assert gradient_error(gradients(actor.model, got), gradients(stock, want)) < 1e-4
    close(scores(actor, sequences[:1], None, position_ids=positions[:1], packed_seq_lens=[7, 1, 6]), want[:, :1])


def test_position_ids_that_only_count_change_nothing(pair, device):
    assert_matches(*pair, position_ids=(ragged_batch(device)[1].cumsum(1) - 1).clamp(min=0))


@pytest.mark.parametrize("empty", ["attention_mask", "action_mask"])
def test_nothing_to_score_gives_zeros_and_zero_gradients(pair, empty, device):
    actor, _ = pair
    sequences, mask = ragged_batch(device)
    masks = {"attention_mask": mask, "action_mask": mask[:, 1:]}
    got = actor(sequences, **{**masks, empty: masks[empty] * 0})
    got.sum().backward()
    assert not got.any()
    assert not any(p.grad.any() for p in actor.parameters())


@pytest.mark.parametrize("reentrant", [False, True])
def test_two_checkpointed_forwards_before_one_backward(options, reentrant, device):
    ours, stock = twin_models("gemma2", device)
    actor = Actor(ours, **options).train()
    actor.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    runs = []
    ours.model.layers[0].mlp.register_forward_pre_hook(lambda *_: runs.append(1))
    batches = [ragged_batch(device), tuple(t[:3].flip(1) for t in ragged_batch(device))]
    got = torch.cat([scores(actor, *batch) for batch in batches], 1)
    want = torch.cat([one_at_a_time(stock, *batch) for batch in batches], 1)
    runs.clear()
    assert gradient_error(gradients(ours, got), gradients(stock, want)) < 1e-4
    assert len(runs) == 2
    actor.gradient_checkpointing_disable()
    assert not any(vars(module).get("gradient_checkpointing") for module in ours.modules())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("keep", [1, 3])
def test_kept_layers_are_not_recomputed(keep, reentrant, options, device):
    ours, stock = twin_models("llama", device, layers=3)
    actor = Actor(ours, **options).train()
    actor.gradient_checkpointing_enable({"use_reentrant": reentrant}, keep_layers=keep)
    runs = []
    for number, layer in enumerate(ours.model.layers):
        layer.mlp.register_forward_pre_hook(lambda *_, number=number: runs.append(number))
    got, want = scores(actor, *ragged_batch(device)), one_at_a_time(stock, *ragged_batch(device))
    runs.clear()
    assert gradient_error(gradients(ours, got), gradients(stock, want)) < 1e-4
    assert sorted(runs) == list(range(3 - keep))
    with pytest.raises(ValueError, match=r"keep_layers=4.*at most 3"):
        actor.gradient_checkpointing_enable(keep_layers=4)
    actor.gradient_checkpointing_enable()
    assert all(layer.gradient_checkpointing for layer in ours.model.layers)


def test_autocast(pair, device):
    actor, stock = pair
    sequences, mask = ragged_batch(device)
    exact = one_at_a_time(stock, sequences, mask, 0.7)
    with torch.autocast(device, torch.bfloat16):
        got, rounded = scores(actor, sequences, mask), one_at_a_time(stock, sequences, mask, 0.7)
    assert got.dtype == torch.float32
    assert (got - exact).norm() < 1.5 * (rounded - exact).norm()
    assert gradient_error(gradients(actor.model, got), gradients(stock, exact)) < 0.1


def test_inference_mode_then_training(pair, device):
    with torch.inference_mode():
        scores(pair[0], *ragged_batch(device))
    assert_matches(*pair)


@pytest.mark.slow
def test_a_compiled_model_alternates_between_scores_and_logits(options):
    torch.compiler.reset()
    ours, stock = twin_models()
    actor = Actor(ours, **options)
    actor.model = torch.compile(ours, backend="eager", dynamic=True)
    sequences, mask = ragged_batch()
    want = one_at_a_time(stock, sequences, mask)
    for step in range(6):
        with torch.compiler.set_stance("fail_on_recompile" if step > 3 else "default"):
            got = scores(actor, sequences, mask, return_logits=step % 2)
        close(got, want)
    close(actor.model(sequences[3:4]).logits, stock(sequences[3:4]).logits)
    close(scores(actor, sequences[1:], mask[1:]), want[:, 1:])


def test_copies_are_independent(pair, device):
    actor, stock = pair
    scores(actor, *ragged_batch(device))
    twins = copy.deepcopy(actor), pickle.loads(pickle.dumps(actor))
    torch.nn.init.zeros_(actor.model.lm_head.weight)
    for twin in twins:
        assert_matches(twin, stock)


def test_every_parameter_is_the_model_s_own_in_order(pair):
    actor, stock = pair
    assert [name for name, _ in actor.named_parameters()] == [f"model.{name}" for name, _ in stock.named_parameters()]


def test_the_first_forward_leaves_modes_and_random_state_alone(options):
    actor = Actor(tiny_model("gpt2", None), **options).train()
    actor.model.transformer.h[0].eval()
    modes, results = [module.training for module in actor.modules()], []
    for _ in range(2):
        torch.manual_seed(0)
        results.append(scores(actor, *ragged_batch()))
    assert torch.equal(*results)
    assert modes == [module.training for module in actor.modules()]


def test_print_trainable_parameters(capsys):
    model = tiny_model()
    model.lm_head.requires_grad_(False)
    Actor(model).print_trainable_parameters()
    total = model.num_parameters()
    assert f"trainable params: {total - 32 * VOCABULARY:,} || all params: {total:,}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sequences": [[1, 2]]}, TypeError, "sequences has type list"),
        ({"sequences": torch.ones(2, 5)}, TypeError, "sequences has dtype torch.float32"),
        ({"sequences": torch.ones(5).long()}, ValueError, r"sequences has shape \(5,\)"),
        ({"sequences": torch.ones(0, 5).long()}, ValueError, r"sequences has shape \(0, 5\)"),
        ({"sequences": torch.full((2, 5), VOCABULARY)}, ValueError, "token id 131.*vocabulary of 131"),
        ({"sequences": torch.full((2, 5), -1)}, ValueError, "token id -1"),
        ({"attention_mask": torch.ones(2, 4)}, ValueError, r"attention_mask has shape \(2, 4\)"),
        ({"attention_mask": torch.full((2, 5), 2)}, ValueError, "attention_mask holds 2.*packed_seq_lens"),
        ({"action_mask": torch.ones(2, 5)}, ValueError, "action_mask has shape.*at most 4"),
        ({"action_mask": torch.ones(3, 2)}, ValueError, r"action_mask has shape \(3, 2\)"),
        ({"action_mask": torch.full((2, 2), 0.5)}, ValueError, "action_mask holds 0.5"),
        ({"action_mask": 3}, TypeError, "action_mask has type int"),
        ({"packed_seq_lens": [2, 3]}, ValueError, "packed_seq_lens describes one row"),
        ({"sequences": torch.ones(1, 5).long(), "packed_seq_lens": [2, 2]}, ValueError, "adds up to 4"),
        ({"sequences": torch.ones(1, 5).long(), "packed_seq_lens": [6, -1]}, ValueError, r"lens\[1\]=-1"),
        ({"position_ids": torch.arange(5)[None]}, ValueError, r"position_ids has shape \(1, 5\)"),
        ({"position_ids": torch.zeros(2, 5)}, TypeError, "position_ids has dtype torch.float32"),
        ({"position_ids": torch.arange(10).view(2, 5)}, ValueError, r"position_ids\[1, 0\] is 5.*token 0"),
        ({"position_ids": torch.tensor([[0, 1, 0, 2, 3]] * 2)}, ValueError, r"position_ids\[0, 3\] is 2.*token 1"),
        (
            {"sequences": torch.ones(1, 2).long(), "position_ids": torch.zeros(1, 2).long(), "packed_seq_lens": [2]},
            ValueError,
            "inside a sample of packed_seq_lens",
        ),
        ({"return_logprobs": False}, ValueError, "Nothing was asked for"),
        ({"return_entropy": True}, ValueError, "return_entropy=True.*return_output=True"),
        ({"return_logits": True}, ValueError, "return_logits=True.*return_output=True"),
        ({"ring_attn_group": 0}, TypeError, "ring_attn_group=0"),
        ({"return_entropies": True}, TypeError, "return_entropies"),
    ],
)
def test_bad_calls_are_named_and_harm_nothing(pair, change, error, message, device):
    call = {"sequences": torch.ones(2, 5).long(), "return_logprobs": True, **change}
    with pytest.raises(error, match=message):
        pair[0](**{name: value.to(device) if torch.is_tensor(value) else value for name, value in call.items()})
    assert_matches(*pair)


@pytest.mark.parametrize("family", ["gpt2", "opt", "gptj", "roberta", "whisper"])
def test_a_sample_longer_than_the_position_table(family, device):
    actor = Actor(tiny_model(family).to(device))
    longest = {"roberta": 510, "whisper": 448}.get(family, 512)
    assert actor(torch.full((1, longest), 5, device=device), return_logprobs=True).isfinite().all()
    with pytest.raises(ValueError, match=f"{longest + 1} tokens.*{longest} positions"):
        actor(torch.full((1, longest + 1), 5, device=device), return_logprobs=True)


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature=0"),
        ({"max_saved_bytes": -1}, ValueError, "max_saved_bytes=-1"),
        ({"share_prefixes": True}, ValueError, "packing_samples=True"),
        ({"packing_sample": True}, TypeError, "packing_sample"),
    ],
)
def test_bad_options(given, error, message):
    with pytest.raises(error, match=message):
        Actor(tiny_model(), **given)
