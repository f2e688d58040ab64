"""OpenRLHF's vLLM sync, from its policy worker to its own `WorkerWrap`.

vLLM and the broadcast group are stand-ins, and so is CUDA IPC on the CPU.
"""

import sys
from contextlib import ExitStack, nullcontext
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from openrlhf_actor import Actor

from ..distributed.engines import wrap
from ..distributed.training import Recipe, shared_checkpoint
from ..loading.helpers import stir_adapter
from ..rollout.chat import save_chat_model
from ..tiny import tiny_model
from ..weights.folders import assert_exports_what_it_saves, assert_holds, tensors_in
from .harness import our_actor
from .workers import ppo_arguments, ppo_options, ppo_worker


class Engine:
    """Runs a remote call when its result is asked for, on the worker that OpenRLHF puts into vLLM."""

    def __init__(self, card, device, wire, with_ray):
        from openrlhf.trainer.ray.vllm_worker_wrap import WorkerWrap

        self.card, self.loaded, self.last, self.resets = card, [], [], []
        self.worker = WorkerWrap()
        self.worker.model_config, self.worker.device = SimpleNamespace(dtype=torch.bfloat16), torch.device(device, 0)
        self.worker.model_runner = SimpleNamespace(model=SimpleNamespace(load_weights=self.load_weights))
        self.worker._model_update_group, self.worker._model_update_with_ray = wire, with_ray
        self.reset_prefix_cache = SimpleNamespace(remote=lambda: partial(self.resets.append, True))
        for method in "update_weight", "update_weight_cuda_ipc":
            setattr(self, method, SimpleNamespace(remote=partial(partial, self.call, method)))

    def load_weights(self, weights):
        for name, tensor in weights:
            assert tensor.device.type == self.worker.device.type
            assert tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
            self.loaded.append((name, tensor.to("cpu", copy=True)))  # the sender may then reuse its memory

    def call(self, method, name, **header):
        self.last.append(header["empty_cache"])
        on_the_host = mock.patch("torch.empty", lambda shape, dtype, device: torch.zeros(shape, dtype=dtype))
        with (
            mock.patch("openrlhf.trainer.ray.utils.get_physical_gpu_id", lambda: self.card),
            on_the_host if self.worker.device.type == "cpu" else nullcontext(),
            mock.patch("builtins.print"),
        ):
            getattr(self.worker, method)(name, **header)


class Wire:
    """A broadcast group: the first call sends, and one call for each engine receives."""

    def __init__(self, engines):
        self.engines, self.sent = engines, []

    def broadcast(self, tensor, src, stream=None, group_name=None):
        assert src == 0 and tensor.is_contiguous()
        if not self.sent:
            self.sent = [tensor.clone()] * self.engines
        else:
            assert (tensor.shape, tensor.dtype) == (self.sent[-1].shape, self.sent[-1].dtype)
            tensor.copy_(self.sent.pop())


def handle_of(tensor):
    """As a CUDA IPC handle: a function and its arguments, of which the worker replaces the seventh."""
    return from_handle, (tensor.float().numpy(), tensor.dtype, *[None] * 5)


def from_handle(values, dtype, *_):
    return torch.tensor(values).to(dtype)


def sync(policy, route, device):
    """Returns two engines, one for each rank's card, after one sync.

    On a GPU the ranks share a card, so the engines, which live in rank 0's process, open rank 1's handles.
    """
    from openrlhf.trainer.ray import ppo_actor

    wire, trainer, ray = Wire(2), policy.trainer, sys.modules["ray"]
    cards = [f"card {rank}" if device == "cpu" else ppo_actor.get_physical_gpu_id() for rank in range(2)]
    trainer.vllm_engines = engines = [Engine(card, device, wire, route == "ray") for card in cards]
    trainer._model_update_group, trainer.use_cuda_ipc = "openrlhf" if route == "ray" else wire, route == "ipc"
    trainer.args.vllm.sync_with_ray = route == "ray"
    sys.modules["ray.util.collective"] = SimpleNamespace(broadcast=wire.broadcast if route == "ray" else None)
    calls = {"get": lambda calls: [call() for call in calls], "util": sys.modules["ray.util"]}
    with mock.patch.multiple(ray, **calls, create=True), ExitStack() as stack:
        if device == "cpu":
            stack.enter_context(mock.patch.object(ppo_actor, "get_physical_gpu_id", lambda: cards[dist.get_rank()]))
            stack.enter_context(mock.patch("torch.multiprocessing.reductions.reduce_tensor", handle_of))
            stack.enter_context(mock.patch("torch.cuda.current_stream"))
        policy.broadcast_to_vllm()
    return engines


def check_sync(family, extra, folder, device="cpu"):
    from openrlhf.trainer.ray import ppo_actor

    if dist.get_rank() == 0:
        save_chat_model(folder / "base", family, layers=1, hidden_size=64, tie_word_embeddings=family == "llama")
    dist.barrier()
    argv = [*ppo_options(folder), *extra.split(), "--vllm.enable_prefix_caching", "--ds.attn_implementation=sdpa"]
    with our_actor():
        policy = ppo_worker(ppo_actor.PolicyModelActor, ppo_arguments(argv), max_steps=1)
        with torch.no_grad():
            for name, parameter in policy.actor.named_parameters():
                if "lora_B" in name:
                    getattr(parameter, "ds_tensor", parameter).fill_(0.05)
                    parameter.fill_(0.05)  # ZeRO-3 keeps small ones gathered
        policy.actor.save_pretrained(folder / "merged", merge=True)
        name = "model.layers.0.self_attn.q_proj.weight"
        assert (tensors_in(folder / "merged")[name] - tensors_in(folder / "base")[name]).abs().max() > 0.02
        for route in "broadcast", "ray", "ipc":
            for engine in sync(policy, route, device):
                if dist.get_rank() == 0:
                    assert_holds(folder / "merged", engine.loaded, torch.bfloat16)
                    assert engine.last == [False] * (len(engine.loaded) - 1) + [True]
                    assert engine.resets == [True]
                else:
                    assert not engine.loaded and not engine.resets


def check_tensor_parallel_sync(folder):
    """OpenRLHF's own sync stays in charge, unless it would send an adapter."""
    from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer

    strategy = SimpleNamespace(args=SimpleNamespace(ds=SimpleNamespace(tensor_parallel_size=2)))
    plain, adapted = (SimpleNamespace(actor=Actor(tiny_model(), lora_rank=rank), strategy=strategy) for rank in (0, 4))
    with mock.patch.object(ActorPPOTrainer, "broadcast_to_vllm") as theirs, our_actor():
        ActorPPOTrainer.broadcast_to_vllm(plain)
        with pytest.raises(ValueError, match="tensor_parallel_size 2"):
            ActorPPOTrainer.broadcast_to_vllm(adapted)
    theirs.assert_called_once_with(plain)


def check_sharded_export(folder):
    base, _ = shared_checkpoint(folder, Recipe("deepseek_v3", tied=True))
    for engine, rank in ("fsdp2", 4), ("fsdp1 flat", 0):
        actor = stir_adapter(Actor(base, bf16=False, lora_rank=rank, target_modules="all-linear" if rank else None))
        assert_exports_what_it_saves(actor, folder / f"whole {rank}")
        wrap(actor, engine, "cpu")
        assert_holds(folder / f"whole {rank}", actor.inference_weights(torch.float32, names="checkpoint"))
