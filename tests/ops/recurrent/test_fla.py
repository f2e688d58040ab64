"""The operators on flash-linear-attention's kernels: on a GPU, or on the CPU with TRITON_INTERPRET=1."""

import importlib.util
import os
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from openrlhf_actor import Actor
from openrlhf_actor.layers import graphs
from openrlhf_actor.ops.recurrent import backends

from ...distributed.test_ring import averaged
from ...hybrids import HYBRIDS, forked_batch, hybrid_twins, repeating
from ...oracle import MODES, gradient_error, gradients, logged, one_at_a_time, scores
from ...ranks import run_cases
from .oracle import KINDS, assert_exact

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("fla"), reason="needs fla-core"),
    *([] if INTERPRETED else [pytest.mark.gpu]),
]
# The interpreter's bf16 arithmetic is wrong. On a GPU these are the sizes of the models below, so kernels compile once.
SETTINGS = (
    {"device": "cpu", "dtype": torch.float32, "heads": (1, 2)}
    if INTERPRETED
    else {"device": "cuda", "dtype": torch.bfloat16, "tolerance": 0.03, "dims": (128, 128)}
)
WIDE = {
    "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "bamba": {"mamba_expand": 16, "mamba_d_head": 128, "mamba_d_state": 128},
    "lfm2": {},
}


class Counter(int):
    """The kernels cast loop counters, which the interpreter leaves as Python's integers."""

    def to(self, dtype):
        return self


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    leave_untuned(monkeypatch)


def leave_untuned(monkeypatch):
    """Leaves each kernel one configuration: trying them all takes minutes."""
    from triton.runtime.autotuner import Autotuner

    backends._load()
    for name, module in list(sys.modules.items()):
        if name.startswith(("fla.ops.", "fla.modules.")):
            for kernel in list(vars(module).values()):
                kernel = kernel if isinstance(kernel, Autotuner) else getattr(kernel, "fn", None)
                if isinstance(kernel, Autotuner):
                    monkeypatch.setattr(kernel, "configs", kernel.configs[:1])
            if INTERPRETED:
                monkeypatch.setattr(module, "range", lambda *args: map(Counter, range(*args)), raising=False)
    if INTERPRETED:
        monkeypatch.setattr(backends, "uses_kernels", lambda tensor: True)
        monkeypatch.setattr(backends, "_LENGTHS", (2, 67, 5, 1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("share", "repeated"), [(False, 0), (True, 0), (True, 30)])
def test_matches_float64(kind, share, repeated):
    with repeating(repeated):
        assert_exact(kind, forked_batch(), share, **SETTINGS)


def check_model(family, mode, ring=None, sizes=None, **options):
    """In bf16, no further from the fp32 stock model than twice the stock model itself is."""
    ours, stock = hybrid_twins(family, "cuda", **sizes or WIDE[family])
    batch = forked_batch("cuda")
    exact = one_at_a_time(stock, *batch)
    exact_gradients = gradients(stock, exact)
    stock.zero_grad()
    rounded = one_at_a_time(stock.bfloat16(), *batch)
    actor = Actor(ours.bfloat16(), **MODES[mode], **options).train()
    actor.gradient_checkpointing_enable()
    with repeating(30), logged() as log:
        got = scores(actor, *batch, ring_attn_group=ring)
        found = gradients(ours, got) if ring is None else averaged(gradients(ours, got))
    assert "Recurrent layers: flash-linear-attention's kernels." in log
    assert (got - exact).norm() < 2 * (rounded - exact).norm()
    assert gradient_error(found, exact_gradients) < 2 * gradient_error(gradients(stock, rounded), exact_gradients)


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "compiled"), [("packed", False), ("shared", False), ("shared", True)])
@pytest.mark.parametrize("family", WIDE)
def test_a_model(family, mode, compiled):
    check_model(family, mode, compile_layers=compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "qwen3_next"])
def test_the_recurrent_part_beside_experts_is_compiled(family):
    """Every token takes all four experts, so that rounding cannot change its route."""
    sizes = HYBRIDS["qwen3_5_text"] | WIDE["qwen3_5_text"] | {"num_experts_per_tok": 4}
    with mock.patch.object(graphs, "run", wraps=graphs.run) as run:
        check_model(family, "shared", sizes=sizes, compile_layers=True)
    assert any(type(call.args[1]).__name__.endswith("GatedDeltaNet") for call in run.call_args_list)


def check_on_a_ring(family):
    with pytest.MonkeyPatch.context() as monkeypatch:
        leave_untuned(monkeypatch)
        check_model(family, "shared", torch.distributed.group.WORLD, compile_layers=False)


@pytest.mark.gpu
def test_models_on_two_ranks():
    report = run_cases({family: partial(check_on_a_ring, family) for family in WIDE}, 2, "nccl")
    assert not any(report.values()), "\n".join(filter(None, report.values()))
