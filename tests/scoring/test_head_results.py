"""Hidden states, top-k, scored ids, supports and a teacher, against the stock models on one sample at a time."""

import pytest
import torch

from openrlhf_actor import Actor

from ..ops.logprobs.readouts_oracle import at, divergence, draw_ids, within
from ..oracle import MODES, gradient_error, gradients, ragged_batch
from ..tiny import VOCABULARY, tiny_model, twin_models

STUDENT = {"model_type": "gemma2", "final_logit_softcapping": 3.0, "attn_logit_softcapping": None}
TEACHER = {"model_type": "phi", "hidden_size": 64}  # with a bias
TEMPERATURES = 0.7, 1.3


def ids_for(labels, seed=0):
    """Ids that differ between the copies of a prefix, but for columns 2 to 4 of the first two rows' samples."""
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        ids = draw_ids(labels.cpu(), VOCABULARY, 5)
    ids[0, 5:8] = ids[1, 2:5]
    return ids.to(labels.device)


def distributions(model, sequences, mask, temperature):
    """Float64 log-probabilities (B, S - 1, V), the head's input (B, S - 1, H), and which columns are scored."""
    log_p = sequences.new_zeros(*sequences[:, 1:].shape, VOCABULARY, dtype=torch.float64)
    hidden, scored = log_p.new_zeros(*log_p.shape[:2], model.config.hidden_size), torch.zeros_like(mask[:, 1:]).bool()
    for row, real in enumerate(mask):
        if len(places := real.nonzero()[:, 0]) > 1:
            output = model(sequences[row, places][None], output_hidden_states=True, use_cache=False)
            log_p[row, places[1:] - 1] = (output.logits[0, :-1].double() / temperature).log_softmax(-1)
            hidden[row, places[1:] - 1], scored[row, places[1:] - 1] = output.hidden_states[-1][0, :-1].double(), True
    return log_p, hidden, scored


def joined(results):
    return torch.cat([values.double().view(*values.shape[:2], -1) for _, values in sorted(results.items())], 2)


def both(actor, teacher, stock, stock_teacher, batch, beta=0.3, **options):
    """Every result of the Actor and of the stock models, by name. `batch` is sequences, action_mask and mask."""
    sequences, actions, mask = batch
    width, labels = actions.shape[1], sequences[:, 1:]
    ids = {name: ids_for(labels, seed) for seed, name in enumerate(["score_ids", "support_ids"])}
    asked = {"return_hidden_states": True, "return_top_k": 4, "teacher": teacher, "divergence_beta": beta}
    log_probs, got = actor(*batch, True, **asked, **{name: v[:, -width:] for name, v in ids.items()}, **options)
    got["log_probs"], top_ids = log_probs, got.pop("top_ids")

    log_p, hidden, scored = distributions(stock, sequences, mask, TEMPERATURES[0])
    with torch.no_grad():
        log_q = distributions(stock_teacher, sequences, mask, TEMPERATURES[1])[0]
    want = {
        "log_probs": within(log_p, labels, ids["support_ids"]),
        "last_hidden_state": hidden,
        "top_log_probs": log_p.topk(4).values,
        "score_log_probs": at(log_p, ids["score_ids"]),
        "divergence": divergence(log_p, log_q, beta),
    }
    scored = scored[:, -width:] & actions.bool()
    want = {name: (values[:, -width:].movedim((0, 1), (-2, -1)) * scored) for name, values in want.items()}
    want = {name: values.movedim((-2, -1), (0, 1)) for name, values in want.items()}
    assert torch.equal(top_ids, log_p.topk(4).indices[:, -width:].where(scored[..., None], -1))
    for name, values in want.items():
        torch.testing.assert_close(got[name].double(), values, atol=1e-4, rtol=0)
    return {name: got[name] for name in want}, want


def batch_with_actions(device="cpu"):
    sequences, mask = ragged_batch(device)
    actions = torch.ones_like(mask[:, 2:])
    actions[1, 5] = 0
    return sequences, actions, mask


def actors(mode, teacher_mode, device="cpu"):
    (ours, stock), (other, stock_teacher) = (twin_models(device=device, **kind) for kind in (STUDENT, TEACHER))
    actor, teacher = Actor(ours, temperature=TEMPERATURES[0], **mode), Actor(other, temperature=1.3, **teacher_mode)
    return actor, teacher, stock, stock_teacher


def check_results(mode, teacher_mode, device="cpu", average=lambda grads: grads, **options):
    actor, teacher, stock, _ = models = actors(mode, teacher_mode, device)
    got, want = both(*models, batch_with_actions(device), **options)
    assert gradient_error(average(gradients(actor.model, joined(got))), gradients(stock, joined(want))) < 1e-4
    assert all(parameter.grad is None for parameter in teacher.parameters())


@pytest.mark.parametrize(
    ("mode", "teacher_mode", "beta"), [("padded", "shared", 0), ("packed", "packed", 0.3), ("shared", "padded", 1)]
)
def test_every_result_in_every_layout(mode, teacher_mode, beta, device):
    check_results(MODES[mode], MODES[teacher_mode], device, beta=beta)


class OwnLinear(torch.nn.Linear):
    def forward(self, hidden):
        return super().forward(hidden)


@pytest.mark.parametrize("path", ["full logits", "logits of the scored rows"])
@pytest.mark.parametrize("who", [0, 1], ids=["student", "teacher"])
def test_heads_that_cannot_be_fused(who, path, device):
    models = actors(MODES["shared"], MODES["packed"], device)
    if path == "full logits":
        models[who].model.lm_head.register_forward_hook(lambda *_: None)
    else:
        models[who].model.lm_head.__class__ = OwnLinear
    got, want = both(*models, batch_with_actions(device))
    assert gradient_error(gradients(models[0].model, joined(got)), gradients(models[2], joined(want))) < 1e-4


def test_copies_with_the_same_ids_are_scored_once(monkeypatch):
    from openrlhf_actor.scoring import readouts

    actor, (sequences, mask), rows = Actor(tiny_model(), **MODES["shared"]), ragged_batch(), []
    read_head = readouts.read_head
    monkeypatch.setattr(readouts, "read_head", lambda *args, **kw: rows.append(len(args[1])) or read_head(*args, **kw))
    for ids in None, torch.full((6, 17, 2), 7), torch.arange(6)[:, None, None].expand(6, 17, 2):
        actor(sequences, attention_mask=mask, return_logprobs=True, support_ids=ids)
    assert rows[0] == rows[1] < rows[2] == (mask.sum(1) - 1).clamp(min=0).sum()


def test_results_without_log_probs_build_no_logits_and_keep_the_models_dtype(device):
    actor, (sequences, mask) = Actor(tiny_model().to(device, torch.bfloat16)), ragged_batch(device)
    with torch.no_grad():
        output = actor(sequences, attention_mask=mask, return_output=True, return_top_k=2, return_hidden_states=True)
        again = actor(sequences, attention_mask=mask, return_output=True, score_ids=output.top_ids.int(), teacher=actor)
    kinds = {name: (values.shape, values.dtype) for name, values in output.items()}
    assert kinds == {
        "top_ids": ((6, 17, 2), torch.int64),
        "top_log_probs": ((6, 17, 2), torch.float32),
        "last_hidden_state": ((6, 17, 32), torch.bfloat16),
    }
    torch.testing.assert_close(again.score_log_probs, output.top_log_probs)
    assert not again.divergence.any()
    with pytest.raises(AttributeError, match="pass teacher"):
        _ = output.divergence


def test_a_batch_without_actions(device):
    models, (sequences, actions, mask) = actors(MODES["shared"], {}, device), batch_with_actions(device)
    got, _ = both(*models, (sequences, actions * 0, mask))
    assert not any(grad.any() for grad in gradients(models[0].model, joined(got)).values())


def test_unscored_columns_may_hold_any_id():
    actor, (sequences, actions, mask) = Actor(tiny_model()), batch_with_actions()
    ids = ids_for(sequences[:, 2:])
    want = actor(sequences, actions, mask, support_ids=ids)
    ids[1, 5], ids[4] = 10**9, -100
    assert torch.equal(actor(sequences, actions, mask, support_ids=ids), want)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"score_ids": torch.full((6, 16, 2), VOCABULARY)}, ValueError, "score_ids holds 131, outside .* of 131"),
        ({"support_ids": torch.full((6, 16, 2), -100)}, ValueError, "support_ids holds -100"),
        ({"support_ids": torch.zeros(6, 17, 2).long()}, ValueError, r"shape \(6, 17, 2\); pass \(6, 16, K\)"),
        ({"score_ids": torch.zeros(6, 16).long()}, ValueError, r"score_ids has shape \(6, 16\)"),
        ({"score_ids": torch.zeros(6, 16, 0).long()}, ValueError, "at least one id"),
        ({"score_ids": torch.zeros(6, 16, 2)}, TypeError, "score_ids has dtype torch.float32"),
        ({"support_ids": [[1]]}, TypeError, "support_ids has type list"),
        ({"return_top_k": 132}, ValueError, "return_top_k=132, but the model has 131 tokens"),
        ({"return_top_k": 0}, ValueError, "return_top_k=0"),
        ({"return_top_k": True}, TypeError, "return_top_k=True"),
        ({"return_top_k": 3, "return_output": False}, ValueError, "return_top_k puts its result in the output"),
        ({"support_ids": torch.zeros(6, 17, 2).long(), "action_mask": None}, ValueError, "only the log-probabilities"),
        ({"teacher": "other vocabulary"}, ValueError, "teacher has a vocabulary of 140 and this Actor one of 131"),
        ({"teacher": torch.nn.Identity()}, ValueError, "teacher has type Identity"),
        ({"teacher": "fine", "divergence_beta": 2}, ValueError, "divergence_beta=2 is out of range"),
        ({"teacher": "fine", "return_top_k": 999}, ValueError, "return_top_k=999"),
    ],
)
def test_bad_arguments_raise_before_either_model_runs(arguments, error, message, watched):
    (models, calls), (sequences, actions, mask) = watched, batch_with_actions()
    arguments = {"action_mask": actions, "attention_mask": mask, "return_output": True} | arguments
    arguments["teacher"] = models.get(arguments.get("teacher"), arguments.get("teacher"))
    with pytest.raises(error, match=message):
        models["student"](sequences, **arguments)
    assert not calls


@pytest.mark.parametrize("name", ["return_top_k", "score_ids", "support_ids"])
def test_a_head_that_was_cut_after_the_first_forward_raises(name):
    actor, (sequences, actions, mask) = Actor(tiny_model()), batch_with_actions()
    actor(sequences, actions, mask)
    actor.model.lm_head.weight = torch.nn.Parameter(actor.model.lm_head.weight[:100])
    argument = 120 if name == "return_top_k" else torch.full((6, 16, 2), 120)
    with pytest.raises(ValueError, match="has 100 tokens but had 131"):
        actor(sequences % 100, actions, mask, True, **{name: argument})


@pytest.fixture(scope="module")
def watched():
    """Actors that have been probed, and a list that notes each later call of their models."""
    sizes, calls = {"student": VOCABULARY, "fine": VOCABULARY, "other vocabulary": 140}, []
    models = {name: Actor(tiny_model(vocab_size=size)) for name, size in sizes.items()}
    for actor in models.values():
        actor(*batch_with_actions())
        actor.model.get_input_embeddings().register_forward_pre_hook(lambda *_: calls.append(1))
    return models, calls
