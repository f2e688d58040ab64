"""Liger's kernels against the stock model: on a GPU, and in Triton's interpreter."""

import copy
import sys
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from packaging.version import Version

from openrlhf_actor import Actor, Critic
from openrlhf_actor.layers import liger

from ..loading.helpers import saved, stir_adapter, with_same_adapter
from ..oracle import assert_matches, gradient_error, gradients, one_at_a_time, ragged_batch, scores, weighted_sum
from ..ranks import run_cases, selected
from ..slow import slow_but
from ..tiny import tiny_model, twin_models
from ..value_models import oracle as value_oracle
from ..vision.test_images import tiny_vlm

pytest.importorskip("liger_kernel")

NORM, GATE, ROPE = "LigerRMSNormFunction", "Mul", "LigerRopeFunction"
ALL = {NORM, GATE, ROPE}
HYBRID = {"layers": 2}  # one of linear attention and one of full
FAMILIES = {
    "llama": ({"mlp_bias": True}, ALL),
    "mistral": ({"hidden_act": "relu"}, {NORM, ROPE}),
    "ministral": ({"head_dim": 8}, ALL),
    "mixtral": ({}, {NORM, ROPE}),
    "phi3": ({"partial_rotary_factor": 0.5}, ALL),
    "granite": ({}, ALL),
    "smollm3": ({}, ALL),
    "exaone4": ({}, ALL),
    "qwen2": ({}, ALL),
    "qwen2_moe": ({}, ALL),
    "qwen3": ({}, ALL),
    "qwen3_moe": ({}, {NORM, ROPE}),
    "gemma": ({}, ALL),
    "gemma2": ({}, ALL),
    "gemma3_text": ({}, ALL),
    "qwen3_next": (HYBRID, ALL),
    "qwen3_5_text": (HYBRID, ALL),
    "qwen3_5_moe_text": (HYBRID, ALL),
    "olmo2": ({}, ALL),
    "olmo3": ({}, ALL),
    "glm4": ({}, {NORM, GATE}),
    "deepseek_v3": ({}, {NORM, GATE}),
    "gpt_oss": ({}, {NORM}),
}
IN_CI = "llama", "phi3", "qwen3_moe", "gemma3_text", "qwen3_5_text", "one model only", "second backward"


def kernels_in(values):
    """Which of Liger's functions made `values`."""
    seen, stack = set(), [values.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in seen:
            seen.add(node)
            stack += [parent for parent, _ in node.next_functions]
    names = {type(node).__name__.removesuffix("Backward") for node in seen}
    return {GATE if name in ("_SiLUMul", "_GELUMul") else name for name in names} & ALL


def short_batch(device):
    """The interpreter runs one program for each row, slowly."""
    sequences, mask = ragged_batch(device)
    return sequences[:2, 1:6], mask[:2, 1:6]


def check_family(family, device, overrides, kernels):
    ours, stock = twin_models(family, device, **{"layers": 1, **overrides})
    batch, plain = short_batch(device), Actor(ours)
    scores(plain, *batch)
    actor = Actor(ours, use_liger_kernel=True)
    if device == "cpu":  # the first forward's probe is most of the interpreter's time; other cases include it
        actor._preparation = plain._preparation
    got, want = scores(actor, *batch), one_at_a_time(stock, *batch)
    assert kernels_in(got) == kernels
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert gradient_error(gradients(ours, got), gradients(stock, want)) < 1e-4


def check_one_model_only(device, folder):
    earlier = Actor(tiny_model(layers=1).to(device))
    code = sys.modules[type(earlier.model).__module__]

    def definitions():
        return {name: (value, getattr(value, "forward", None)) for name, value in vars(code).items()}

    before = definitions()
    options = {"bf16": False, "device_map": device, "lora_rank": 4, "packing_samples": True}
    actor = Actor(saved(folder, layers=1), use_liger_kernel=True, target_modules="all-linear", **options)
    batch = short_batch(device)
    assert definitions() == before
    assert not kernels_in(scores(earlier, *batch))
    assert not kernels_in(scores(Actor(folder, **options), *batch))

    twin = copy.deepcopy(actor).train()
    stir_adapter(twin.model)
    assert kernels_in(scores(twin, *batch)) == ALL
    twin.gradient_checkpointing_enable()
    assert_matches(twin, with_same_adapter(tiny_model(layers=1).to(device), twin), batch)


def check_vision_model():
    actor, batch = Actor(tiny_vlm("gemma3"), use_liger_kernel=True), short_batch("cpu")
    assert kernels_in(scores(actor, *batch)) == ALL
    assert_matches(actor, tiny_vlm("gemma3"), batch)


def check_critic(folder):
    value_oracle.saved_classifier(folder, layers=1)
    critic, stock = Critic(folder, bf16=False, use_liger_kernel=True), value_oracle.classifier(folder)
    batch = short_batch("cpu")
    got, want = value_oracle.values_of(critic, *batch), value_oracle.expected(Critic, stock, *batch)
    assert kernels_in(got) == ALL
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
    assert gradient_error(gradients(critic.model, got), gradients(stock, want)) < 1e-4


def check_second_backward_raises(device):
    loss = weighted_sum(scores(Actor(tiny_model(layers=1).to(device), use_liger_kernel=True), *short_batch(device)))
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="supports one backward"):
        loss.backward()


class _Scalar(float):
    def to(self, dtype):
        return float(self)


@contextmanager
def interpreter():
    """Supplies what Liger uses and Triton's interpreter lacks: two functions of libdevice, and `.to` on a float."""
    import triton.language as tl

    with (
        mock.patch.object(liger, "has_device", lambda: True),
        mock.patch("liger_kernel.ops.rms_norm.rsqrt", lambda x: 1 / tl.sqrt(x)),
        mock.patch("liger_kernel.ops.geglu.tanh", lambda x: 1 - 2 / (tl.exp(2 * x) + 1)),
        mock.patch("liger_kernel.ops.swiglu.float", _Scalar, create=True),
    ):
        yield


def interpreted(check, *args):
    with interpreter():
        check(*args)


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    checks = {family: (check_family, family, "cpu", *FAMILIES[family]) for family in FAMILIES}
    checks["one model only"] = check_one_model_only, "cpu", tmp_path_factory.mktemp("liger")
    checks["vision"] = (check_vision_model,)
    checks["critic"] = check_critic, tmp_path_factory.mktemp("critic")
    checks["second backward"] = check_second_backward_raises, "cpu"
    checks = selected(checks, request)
    # Triton reads this when it is imported. Any value but "1" leaves the head on its PyTorch twins, which are quicker.
    return run_cases({name: partial(interpreted, *check) for name, check in checks.items()}, 1, TRITON_INTERPRET="true")


@pytest.mark.skipif(
    Version(version("triton")) < Version("3.7") and Version(version("numpy")) >= Version("2.4"),
    reason="this Triton's interpreter cannot run loops with this NumPy",
)
@pytest.mark.xdist_group("liger")
@pytest.mark.parametrize("case", slow_but([*FAMILIES, "one model only", "vision", "critic", "second backward"], *IN_CI))
def test_in_the_interpreter(case, reports):
    assert reports[case] is None, reports[case]


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_every_kernel_launches_on_the_card_of_its_tensors(family, monkeypatch):
    """The CPU stands for a card that is not the current one, and each kernel for its launch alone."""
    from liger_kernel.ops import geglu, rms_norm, rope, swiglu

    current, launches = [], []

    @contextmanager
    def make_current(device):
        current.append(device)
        yield
        current.pop()

    class Kernel(str):
        def __getitem__(self, grid):
            return lambda *args, **kwargs: launches.append((self, current[-1:] == [torch.device("cpu")]))

    monkeypatch.setattr(torch.cpu, "device", make_current, raising=False)
    monkeypatch.setattr(liger, "has_device", lambda: True)
    for module in geglu, rms_norm, rope, swiglu:
        for name in [name for name in vars(module) if name == "_triton_rope" or name.endswith("_kernel")]:
            monkeypatch.setattr(module, name, Kernel(module.__name__))
    model = Actor(tiny_model(family, layers=1), use_liger_kernel=True).model
    model(short_batch("cpu")[0]).logits.sum().backward()
    assert len(launches) == 2 * 5  # three norms, the gate and RoPE, forward and backward
    assert [name for name, on_its_card in launches if not on_its_card] == []


def test_every_supported_family_is_tested():
    assert FAMILIES.keys() == liger._FAMILIES.keys()


def test_an_unsupported_model_is_named(monkeypatch):
    monkeypatch.setattr(liger, "has_device", lambda: True)
    with pytest.raises(ValueError, match=r"does not support GPT2LMHeadModel \(gpt2\)"):
        Actor(tiny_model("gpt2"), use_liger_kernel=True)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "phi3"])
def test_on_a_gpu(family):
    check_family(family, "cuda", *FAMILIES[family])


@pytest.mark.gpu
def test_one_model_only_on_a_gpu(tmp_path):
    check_one_model_only("cuda", tmp_path)
    check_second_backward_raises("cuda")
