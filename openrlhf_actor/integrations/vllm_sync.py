"""Sends the policy to OpenRLHF's vLLM engines as a checkpoint holds it: merged, dequantized and under its names."""

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing import reductions

from ..actor import Actor
from ..hf.structure import adapter_layers
from ..hf.unwrap import base_model
from ..weights import weights_of_one_dtype

_ENGINE_DTYPE = torch.bfloat16  # OpenRLHF starts every engine in it, and its workers refuse a tensor of another type


def patch_trainer(module: Any) -> None:
    """Replaces `ActorPPOTrainer.broadcast_to_vllm` in OpenRLHF's `ppo_actor` module."""
    theirs = module.ActorPPOTrainer.broadcast_to_vllm

    @functools.wraps(theirs)
    def broadcast_to_vllm(trainer: Any) -> None:
        if not isinstance(trainer.actor, Actor):
            theirs(trainer)
        elif (size := trainer.strategy.args.ds.tensor_parallel_size) > 1:
            _check_plain(trainer.actor.model, size)
            theirs(trainer)  # only it gathers DeepSpeed's slices
        else:
            _sync(trainer, module)

    module.ActorPPOTrainer.broadcast_to_vllm = broadcast_to_vllm


def _check_plain(model: torch.nn.Module, size: int) -> None:
    if adapter_layers(model) or getattr(base_model(model), "is_quantized", False):
        raise ValueError(
            f"With --ds.tensor_parallel_size {size}, a LoRA or quantized Actor cannot be merged for vLLM; "
            "pass --ds.tensor_parallel_size 1."
        )


def _sync(trainer: Any, module: Any) -> None:
    """Updates every engine, one tensor at a time. All ranks gather, and rank 0 talks to the engines."""
    weights = weights_of_one_dtype(trainer.actor.model, _ENGINE_DTYPE)
    clears_cache = dist.get_rank() == 0 and getattr(trainer.strategy.args.vllm, "enable_prefix_caching", False)
    resets = [engine.reset_prefix_cache.remote() for engine in trainer.vllm_engines] if clears_cache else []
    send = _share if trainer.use_cuda_ipc else _broadcast
    torch.cuda.empty_cache()
    for name, tensor, is_last in _marking_last(weights):
        send(trainer, module, name, tensor.to(torch.cuda.current_device()), is_last)
    if resets:
        module.ray.get(resets)
    torch.cuda.empty_cache()
    module.torch_dist_barrier_and_cuda_sync()


def _marking_last(weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor, bool]]:
    current = next(weights, None)
    while current is not None:
        following = next(weights, None)
        yield *current, following is None
        current = following


def _broadcast(trainer: Any, module: Any, name: str, tensor: Tensor, is_last: bool) -> None:
    """Announces `tensor` to the engines, and sends it over the group that rank 0 shares with them."""
    if dist.get_rank() != 0:
        return
    header = {"dtype": tensor.dtype, "shape": tensor.shape, "empty_cache": is_last}
    loaded = [engine.update_weight.remote(name, **header) for engine in trainer.vllm_engines]
    group = trainer._model_update_group
    if getattr(trainer.strategy.args.vllm, "sync_with_ray", False):
        importlib.import_module("ray.util.collective").broadcast(tensor, 0, group_name=group)
    else:
        group.broadcast(tensor, src=0, stream=torch.cuda.current_stream())
    module.ray.get(loaded)


def _share(trainer: Any, module: Any, name: str, tensor: Tensor, is_last: bool) -> None:
    """Gives each engine a CUDA IPC handle to the copy of `tensor` on its own card."""
    everyone: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, (module.get_physical_gpu_id(), reductions.reduce_tensor(tensor)))
    if dist.get_rank() == 0:
        header = {"dtype": tensor.dtype, "shape": tensor.shape, "ipc_handles": dict(everyone), "empty_cache": is_last}
        module.ray.get([engine.update_weight_cuda_ipc.remote(name, **header) for engine in trainer.vllm_engines])
    module.torch_dist_barrier_and_cuda_sync()  # every rank's copy must live until the engines have read it
