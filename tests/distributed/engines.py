"""Wraps an Actor's model as trainers do. Each returns a function that takes one optimizer step on a loss."""

from functools import partial

import torch
from torch.distributed import get_world_size
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy
from torch.nn.parallel import DistributedDataParallel

from openrlhf_actor.hf.structure import output_layer


def optimizer(model):
    """Not Adam, which would hide a gradient of the wrong size."""
    return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01, momentum=0.5)


def ds_config(engine, **sections):
    if "zero" not in engine:
        return None
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for 40 s
    tuning = dict.fromkeys(["reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"], 10_000)
    if engine == "tight zero3":  # as at 70B: little stays gathered, and a few layers are prefetched
        tuning |= {"stage3_max_live_parameters": 20_000, "stage3_max_reuse_distance": 20_000}
        tuning |= {"stage3_param_persistence_threshold": 40}  # the norms
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": int(engine[-1]), "stage3_param_persistence_threshold": 0, **tuning},
        **sections,
    }


def wrap(actor, engine, device, **sections):
    if config := ds_config(engine, **sections):
        import deepspeed

        actor.model, *_ = deepspeed.initialize(model=actor.model, optimizer=optimizer(actor.model), config=config)
        return lambda loss: (actor.model.backward(loss), actor.model.step())
    actor.model = _WRAPPERS[engine](actor.model.to(device), torch.device(device, 0 if device == "cuda" else None))
    steps = optimizer(actor.model)
    return lambda loss: (loss.backward(), steps.step(), steps.zero_grad())


def _is_layer(module):
    return type(module).__name__.endswith("DecoderLayer")


def _fsdp2(model, device, **settings):
    shard = partial(fully_shard, mesh=init_device_mesh(device.type, (get_world_size(),)), **settings)
    for module in list(filter(_is_layer, model.modules())):
        shard(module)
    if not getattr(model.config, "tie_word_embeddings", False):
        shard(output_layer(model))
    return shard(model)


def _fsdp1(model, device, use_orig_params, **settings):
    def is_unit(module):
        """Without the original parameters, a unit is all frozen or all trained."""
        own_head = module is head and not model.config.tie_word_embeddings
        return _is_layer(module) or own_head or (not use_orig_params and module in adapters)

    head = model.get_output_embeddings()
    adapters = {module for name, module in model.named_modules() if name.endswith(("lora_A.default", "lora_B.default"))}
    policy = partial(lambda_auto_wrap_policy, lambda_fn=is_unit)
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=device, use_orig_params=use_orig_params, **settings
    )


_WRAPPERS = {
    "ddp": lambda model, device: DistributedDataParallel(model),
    "fsdp1": partial(_fsdp1, use_orig_params=True),
    "fsdp1 flat": partial(_fsdp1, use_orig_params=False),
    "fsdp1 gradients": partial(_fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP),
    "fsdp1 unsharded": partial(_fsdp1, use_orig_params=True, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp2": _fsdp2,
    "fsdp2 bf16": partial(_fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "fsdp2 bf16 outputs": partial(_fsdp2, mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16)),
}
