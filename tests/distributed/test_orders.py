"""Random orders of a trainer's calls on two ranks, beside one unsharded process in float64.

`ORDER_SEEDS=5` runs that many orders of each case, in the place of one.
"""

import copy
import os
import random
import zlib
from functools import partial

import pytest
import torch
import torch.distributed as dist

from openrlhf_actor import Actor

from ..loading.helpers import stock
from ..oracle import one_at_a_time, scores, weighted_sum
from ..ranks import ON_THE_CPU, run_in_folders, selected
from ..rollout.oracle import assert_greedy, ragged_prompts
from ..slow import slow_but
from .engines import ds_config, optimizer, wrap
from .training import Recipe, batch, parameters, shared_checkpoint

pytest.importorskip("deepspeed")


class Run:
    """A sharded Actor and its unsharded twin. Each method makes one call on both, and compares."""

    def __init__(self, engine, recipe, folder, device):
        self.base, self.adapter = shared_checkpoint(folder, recipe, layers=6)
        config = ds_config(engine)
        self.actor = Actor(self.adapter or self.base, bf16=False, ds_config=config, **recipe.options).train()
        if recipe.checkpointing is not None:
            self.actor.gradient_checkpointing_enable(recipe.checkpointing)
        wrap(self.actor, engine, device)
        self.optimizer = None if config else optimizer(self.actor.model)
        self.twin = stock(self.base, self.adapter, torch.float64)
        self.twin_optimizer = optimizer(self.twin)
        self.references = {"off": stock(self.base), "initial": stock(self.base, self.adapter)}
        self.recipe, self.folder, self.device, self.calls, self.has_gradients = recipe, folder, device, 0, False

    def batch(self, rank, device="cpu"):
        sequences, _, mask = batch(self.recipe, self.calls, rank, device)
        return sequences, mask

    def scored(self, oracle):
        group = dist.group.WORLD if self.recipe.ring else None
        got = scores(self.actor, *self.batch(dist.get_rank(), self.device), ring_attn_group=group)
        with torch.no_grad():
            want = one_at_a_time(oracle, *self.batch(dist.get_rank()))
        torch.testing.assert_close(got.cpu().double(), want, atol=1e-4, rtol=0)
        return got

    def train(self, between=None):
        if self.optimizer is None and self.has_gradients:  # DeepSpeed takes one backward for each step
            self.step()
        loss = weighted_sum(self.scored(self.twin)) / 16
        if between is not None:
            between()
        loss.backward() if self.optimizer else self.actor.model.backward(loss)
        for rank in range(dist.get_world_size()):
            (weighted_sum(one_at_a_time(self.twin, *self.batch(rank))) / 16 / dist.get_world_size()).backward()
        self.has_gradients = True

    def train_around_a_reference(self):
        self.train(self.reference if self.adapter else self.score)

    def step(self):
        if not self.has_gradients:
            self.train()
        for steps in self.optimizer or self.actor.model, self.twin_optimizer:
            steps.step()
            steps.zero_grad()
        self.has_gradients = False

    @torch.no_grad()
    def score(self):
        self.scored(self.twin)

    def score_and_drop_the_graph(self):
        self.scored(self.twin)

    def reference(self):
        which = ["off", "initial"][self.calls % 2]
        with self.actor.reference(adapter=which):
            self.scored(self.references[which])

    def generate(self):
        prompts = [t[dist.get_rank() :][:2] for t in ragged_prompts(self.device)]
        assert_greedy(self.actor, self.twin.to(self.device), prompts, limit=1 + dist.get_rank())
        self.twin.cpu()

    def save(self):
        out = self.folder / "out"
        self.actor.save_pretrained(out)
        loaded = stock(self.base, out, torch.float64) if self.adapter else stock(out, dtype=torch.float64)
        torch.testing.assert_close(parameters(loaded), parameters(self.twin), atol=1e-5, rtol=0)

    def export(self):
        got = {name: tensor.cpu().double() for name, tensor in self.actor.inference_weights(torch.float32)}
        twin = copy.deepcopy(self.twin).merge_and_unload() if self.adapter else self.twin
        torch.testing.assert_close(got, parameters(twin), atol=1e-5, rtol=0)


def check_order(engine, recipe, order, folder, device="cpu"):
    run = Run(engine, recipe, folder, device)
    for run.calls, name in enumerate(order):
        try:
            getattr(run, name)()
        except Exception as error:
            raise AssertionError(f"in the last of {order[: run.calls + 1]}") from error


def random_order(recipe, seed):
    """Three steps, after which ZeRO-3 prefetches, and then every call in a shuffled order."""
    calls = ["train", "train_around_a_reference", "score", "score_and_drop_the_graph", "generate", "save", "export"]
    calls += ["score", "train", *["step"] * 4, *["reference"] * (2 if recipe.lora else 0)]
    return ["step"] * 3 + random.Random(seed).sample(calls, len(calls)) + ["step", "score", "save"]


PACKED = {"packing_samples": True}
RECIPES = {
    "tied": Recipe(tied=True),
    "lora": Recipe(lora=["q_proj", "down_proj"], checkpointing={}, options=PACKED),
    "ring": Recipe(ring=True, checkpointing={}, options={**PACKED, "share_prefixes": True}),
}
ENGINES = {"tight zero3": RECIPES, "fsdp2": ["tied", "lora"], "fsdp1": ["tied"]}
STALE = [
    call
    for idle in ("score", "generate", "score_and_drop_the_graph")
    for call in ("train_around_a_reference", idle, "step", "score")
]
CASES = {
    **{
        case: partial(check_order, engine, RECIPES[name], random_order(RECIPES[name], zlib.crc32(case.encode())))
        for engine, names in ENGINES.items()
        for name in names
        for seed in range(int(os.environ.get("ORDER_SEEDS", 1)))
        for case in [f"{engine}, {name}, order {seed}"]
    },
    **{
        f"{engine}, a forward between backward and step": partial(check_order, engine, RECIPES["tied"], STALE)
        for engine in ("fsdp2", "fsdp1", "fsdp1 flat", "fsdp1 gradients")
    },
}
IN_CI = [
    "tight zero3, lora, order 0",
    "fsdp2, tied, order 0",
    "fsdp2, a forward between backward and step",
    "fsdp1, a forward between backward and step",
]


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_in_folders(selected(CASES, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.xdist_group("orders")
@pytest.mark.parametrize("case", CASES if "ORDER_SEEDS" in os.environ else slow_but(CASES, *IN_CI))
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
