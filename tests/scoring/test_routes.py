"""Recording and replaying routes, against the stock model with its `topk` overruled."""

import copy
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from openrlhf_actor import Actor

from ..oracle import MODES, gradient_error, gradients, one_at_a_time, ragged_batch, scores
from ..tiny import tiny_model, twin_models

EXPERTS, TOP_K = 4, 2
FAMILIES = {
    "qwen3_moe": {"num_experts": EXPERTS, "norm_topk_prob": False},
    "qwen3_5_moe_text": {},
    "mixtral": {},
    "deepseek_v3": {"layers": 3},  # the first is dense
    "glm4_moe": {"layers": 3, "norm_topk_prob": False, "routed_scaling_factor": 1.7},
    "gpt_oss": {},
}


def random_routes(mask, seed=0):
    """Copies of the prompt agree in their first three tokens and differ after. Some tokens route freely."""
    generator = torch.Generator().manual_seed(seed)
    routes = torch.rand(*mask.shape, 2, EXPERTS, generator=generator).argsort(-1)[..., :TOP_K]
    routes[torch.rand(routes.shape[:3], generator=generator) < 0.15] = -1
    routes[0, 3:6] = routes[1, :3]
    return routes.to(mask.device)


@contextmanager
def overruled(routes, used):
    """The stock routers' choices become `routes` (T, L, K) where those are not -1, and are appended to `used`."""
    topk = torch.topk

    def choose(values, k, *args, **kwargs):
        if (values.shape[-1], k) != (EXPERTS, TOP_K):
            return topk(values, k, *args, **kwargs)
        given = routes[:, len(used)]
        used.append(given.where(given >= 0, topk(values, k, *args, **kwargs).indices))
        return values.gather(1, used[-1]), used[-1]

    with mock.patch.object(torch, "topk", choose):
        yield


def stock_with_routes(model, sequences, mask, routes, temperature=1.0):
    """Log-probabilities and entropy (2, B, S - 1), and the routes that were used, for samples of two tokens or more."""
    results, recorded = [], torch.full_like(routes, -1)
    for row, real in enumerate(mask.bool()):
        with overruled(routes[row, real], used := []):
            results.append(one_at_a_time(model, sequences[row : row + 1], mask[row : row + 1], temperature))
        if used:
            recorded[row, real] = torch.stack(used, 1)
    return torch.cat(results, 1), recorded


def recorded(actor, sequences, mask, **options):
    with torch.no_grad():
        return actor(sequences, None, mask, True, return_routed_experts=True, **options).routed_experts


def check_replay(family, mode, device="cpu", checkpointing=None, average=lambda grads: grads, **options):
    """Two forwards with different routes, and one without, come before one backward."""
    ours, stock = twin_models(family, device, **FAMILIES[family])
    actor, (sequences, mask) = Actor(ours, **mode).train(), (t[:5] for t in ragged_batch(device))
    if checkpointing is not None:
        actor.gradient_checkpointing_enable(checkpointing)
    got, want = [], []
    for routes in None, random_routes(mask), random_routes(mask, 1):
        got.append(scores(actor, sequences, mask, routed_experts=routes, **options))
        given = torch.full_like(random_routes(mask), -1) if routes is None else routes
        values, used = stock_with_routes(stock, sequences, mask, given)
        want.append(values)
        found = recorded(actor, sequences, mask, routed_experts=routes, **options)
        assert torch.equal(found.long().sort().values, used.sort().values)
    got, want = torch.stack(got), torch.stack(want)
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert (want[0] - want[1]).abs().max() > 1e-2
    grads = average(gradients(actor.model, got))
    assert gradient_error(grads, gradients(stock, want)) < 1e-4
    routers = [grad for name, grad in grads.items() if name.endswith(("mlp.gate.weight", "router.weight"))]
    assert [bool(grad.any()) for grad in routers] == [True, True]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_with_checkpointing_and_sharing(family, device):
    check_replay(family, MODES["shared"], device, checkpointing={})


@pytest.mark.parametrize(("mode", "checkpointing"), [("padded", {"use_reentrant": True}), ("packed", None)])
def test_other_layouts(mode, checkpointing, device):
    check_replay("mixtral", MODES[mode], device, checkpointing)


def test_an_adapter_on_the_router_gets_its_gradient():
    models, (sequences, mask) = [], ragged_batch()
    for model in twin_models("mixtral"):
        torch.manual_seed(0)
        config = LoraConfig(target_modules=[], target_parameters=["gate.weight"], init_lora_weights=False)
        models.append(get_peft_model(model, config))
    actor, routes = Actor(models[0]), random_routes(mask)
    actor.gradient_checkpointing_enable()
    got = scores(actor, sequences, mask, routed_experts=routes)
    want = stock_with_routes(models[1], sequences, mask, routes)[0]
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert gradient_error(gradients(actor.model, got), gradients(models[1], want)) < 1e-4


@pytest.fixture(scope="module")
def deepseek():
    return Actor(tiny_model("deepseek_v3", layers=3).bfloat16(), **MODES["shared"])


def test_recorded_routes_repeat_the_forward_to_the_bit_in_any_format(deepseek):
    sequences, mask = ragged_batch()
    routes, want = recorded(deepseek, sequences, mask), scores(deepseek, sequences, mask)
    assert routes.shape == (6, 18, 2, TOP_K)
    assert torch.equal((routes == -1).all(3).all(2), mask == 0)
    assert torch.equal(scores(deepseek, sequences, mask, routed_experts=routes), want)

    other = routes.roll(1, 2)
    want = scores(deepseek, sequences, mask, routed_experts=other)
    with_dense_layers = torch.cat([torch.zeros_like(other[:, :, :1]), other], 2)
    for given in other.to(torch.uint8), other.to(torch.uint16), other[:, :-1].to(torch.int8), with_dense_layers:
        assert torch.equal(scores(deepseek, sequences, mask, routed_experts=given), want)
    assert torch.equal(scores(copy.deepcopy(deepseek), sequences, mask, routed_experts=other), want)


@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3"])
def test_experts_that_the_router_all_but_bans_give_finite_results(family):
    model, (sequences, mask) = tiny_model(family, **FAMILIES[family]), ragged_batch()
    for layer in model.model.layers[-2:]:
        layer.mlp.gate.weight.data *= 1000
    got = scores(Actor(model), sequences, mask, routed_experts=random_routes(mask))
    assert got.isfinite().all()
    assert all(grad.isfinite().all() for grad in gradients(model, got).values())


def test_checkpointing_turned_on_through_transformers_replays_and_any_other_raises():
    (sequences, mask), grads = ragged_batch(), []
    for checkpointed in False, True:
        actor = Actor(tiny_model("mixtral")).train()
        if checkpointed:
            actor.model.gradient_checkpointing_enable({"use_reentrant": True})
        grads.append(gradients(actor.model, scores(actor, sequences, mask, routed_experts=random_routes(mask))))
    assert gradient_error(*grads) < 1e-6

    actor = Actor(tiny_model("mixtral"))
    actor.model.model.layers[0] = checkpoint_wrapper(actor.model.model.layers[0])
    with pytest.raises(RuntimeError, match="without their routed_experts"):
        gradients(actor.model, scores(actor, sequences, mask, routed_experts=random_routes(mask)))


@pytest.mark.parametrize(("family", "message"), [("llama", "has no experts"), ("phimoe", "does not know")])
def test_models_without_a_known_router_are_refused(family, message):
    actor, (sequences, mask) = Actor(tiny_model(family)), ragged_batch()
    with pytest.raises(ValueError, match=f"return_routed_experts was given, but .*{message}"):
        recorded(actor, sequences, mask)
    with pytest.raises(ValueError, match=f"routed_experts was given, but .*{message}"):
        scores(actor, sequences, mask, routed_experts=random_routes(mask))


def test_a_block_that_goes_around_its_router_is_refused():
    model, (sequences, mask) = tiny_model("mixtral"), ragged_batch()
    model.model.layers[1].mlp.forward = lambda hidden: hidden
    with pytest.raises(RuntimeError, match="hooks of 2 routers ran 1 times"):
        scores(Actor(model), sequences, mask, routed_experts=random_routes(mask))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda r: r[:, 2:], ValueError, r"shape \(6, 16, 2, 2\); .* \(6, 17 or 18, 2 or 3, 2\)"),
        (lambda r: r[..., :1], ValueError, r"shape \(6, 18, 2, 1\)"),
        (lambda r: r[0], ValueError, r"shape \(18, 2, 2\)"),
        (lambda r: r.float(), TypeError, "routed_experts has dtype"),
        (lambda r: r + 1, ValueError, "holds 4, but the model has 4 experts"),
        (lambda r: r + 2**16, ValueError, "holds 65535"),
        (lambda r: r - 1, ValueError, "holds -2"),
        (lambda r: r * 0, ValueError, r"routed_experts\[0, 3\] holds \[0, 0\] for layer 1"),
        (lambda r: r.index_fill(3, torch.tensor([0]), -1), ValueError, "pass 2 different experts, or only -1"),
    ],
)
def test_bad_routes(change, error, message, deepseek):
    sequences, mask = ragged_batch()
    with pytest.raises(error, match=message):
        scores(deepseek, sequences, mask, routed_experts=change(random_routes(mask)))
