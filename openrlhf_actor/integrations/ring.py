"""Lets OpenRLHF set up a ring without `ring_flash_attn`, which only its own models need.

Its strategy makes the ring's group and, in the same call, puts `ring_flash_attn` into transformers for the whole
process. Here the second step waits until one of OpenRLHF's own models is built or run on the ring.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

# The size of the current ring and OpenRLHF's own set-up of it, until that has succeeded.
_postponed: list[tuple[int, Callable[[], None]]] = []


def patch_strategy(module: Any) -> None:
    """Makes `DeepspeedStrategy.setup_ring_attn` set up the group alone."""
    theirs = module.DeepspeedStrategy.setup_ring_attn

    @functools.wraps(theirs)
    def setup_ring_attn(strategy: Any, ds_device_mesh: Any) -> None:
        if strategy.ring_attn_size == 1:
            _postponed.clear()
            theirs(strategy, ds_device_mesh)
            return
        _postponed[:] = [(strategy.ring_attn_size, functools.partial(theirs, strategy, ds_device_mesh))]
        module.set_ring_attn_group(ds_device_mesh.get_group("sp"))
        strategy.ring_attn_rank = dist.get_rank(strategy.ring_attn_group)

    module.DeepspeedStrategy.setup_ring_attn = setup_ring_attn


def patch_value_models(module: Any) -> None:
    """Finishes the set-up as a critic or reward model is built, so that an error comes before its weights load."""
    for name in "_get_critic_model", "_get_reward_model":
        setattr(module, name, _after_their_setup(getattr(module, name)))


def patch_slicing(module: Any) -> None:
    """Finishes the set-up before a model that was built earlier runs on its slice of a batch."""
    module.update_ring_attn_params = _after_their_setup(module.update_ring_attn_params)


def _after_their_setup(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        _finish_setup()
        return function(*args, **options)

    return call


def _finish_setup() -> None:
    for size, setup in _postponed:
        try:
            setup()
        except ImportError as error:
            raise ImportError(
                f"With --ds.ring_attn_size {size}, OpenRLHF's own critic and reward model need ring_flash_attn, which "
                f"does not import ({error}); pass --value-models to the launcher (value_models=True to patch_openrlhf) "
                "to use this package's, pip install ring_flash_attn, or pass --ds.ring_attn_size 1."
            ) from error
    _postponed.clear()
