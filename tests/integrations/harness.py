"""Runs OpenRLHF's own code in a test's process, with either Actor."""

import sys
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from unittest import mock

import torch

from openrlhf_actor.integrations import drop_in, patch_openrlhf, ring

from ..ranks import run_in_folders
from . import stand_ins


def run_offline(cases, ranks, tmp_path_factory, backend="gloo", **environment):
    cache = str(tmp_path_factory.mktemp("cache"))
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": cache, "TQDM_DISABLE": "1"}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}  # DeepSpeed turns to MPI without one, but never dials it
    started = {name: partial(_run, case) for name, case in cases.items()}
    return run_in_folders(started, ranks, tmp_path_factory, backend, **offline | address | environment)


def _run(case, folder):
    _prepare()
    with torch.compiler.set_stance("force_eager"):  # OpenRLHF compiles its entropy, which takes long
        case(folder)


@cache
def _prepare():
    stand_ins.install_without_ray()
    import datasets
    import deepspeed
    from openrlhf.utils.deepspeed import deepspeed as strategy

    mapped = datasets.Dataset.map  # OpenRLHF would start eight processes for a few rows
    datasets.Dataset.map = lambda self, *args, num_proc=None, **options: mapped(self, *args, **options)
    initialize = deepspeed.initialize

    def without_compiling(**options):
        """PyTorch's AdamW, where DeepSpeed would first compile its own."""
        options.get("config", {}).get("optimizer", {}).get("params", {}).update(torch_adam=True)
        return initialize(**options)

    deepspeed.initialize = without_compiling
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if torch.cuda.is_available():
        return
    # OpenRLHF names CUDA wherever it means "this rank's device".
    vars(torch.cuda).update(set_device=lambda _: None, synchronize=lambda: None, current_device=lambda: "cpu")
    mesh, average = strategy.init_device_mesh, strategy.DeepspeedStrategy.moving_average
    strategy.init_device_mesh = lambda _, *shape, **names: mesh("cpu", *shape, **names)
    strategy.DeepspeedStrategy.moving_average = lambda self, model, ema, beta, _: average(self, model, ema, beta, "cpu")
    from openrlhf.trainer.ppo_utils import replay_buffer

    replay_buffer.torch = mock.Mock(wraps=torch, Tensor=torch.Tensor, device=lambda name: torch.device("cpu"))


@contextmanager
def their_actor():
    """Its patch of transformers' ZeRO-3 loader would outlive it, and fails on transformers 5.27."""
    from openrlhf.models import actor

    assert actor.Actor.__module__ == "openrlhf.models.actor"
    with mock.patch.object(actor, "_patch_zero3_weight_mapping"):
        yield


@contextmanager
def our_actor(patch=patch_openrlhf):
    """Undoes the patch afterwards, so that one process serves many cases."""
    from openrlhf.models import actor, model, ring_attn_utils
    from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer
    from openrlhf.utils.deepspeed import DeepspeedStrategy, deepspeed_utils

    rebound = {
        "Actor": actor.Actor,
        "get_llm_for_sequence_regression": model.get_llm_for_sequence_regression,
        "offload_deepspeed_states": deepspeed_utils.offload_deepspeed_states,
        "reload_deepspeed_states": deepspeed_utils.reload_deepspeed_states,
    }
    changed = {
        model: "_get_critic_model _get_reward_model",
        ring_attn_utils: "update_ring_attn_params RING_ATTN_GROUP",
        ActorPPOTrainer: "broadcast_to_vllm",
        DeepspeedStrategy: "setup_ring_attn save_model save_ckpt load_ckpt",
    }
    with ExitStack() as stack:
        for owner, names in changed.items():
            stack.enter_context(mock.patch.multiple(owner, **{name: getattr(owner, name) for name in names.split()}))
        stack.enter_context(mock.patch.object(ring, "_postponed", []))
        stack.enter_context(mock.patch.object(sys.modules["ray"], "init"))
        stack.enter_context(mock.patch.multiple(drop_in.Actor, kinds=drop_in.Actor.kinds, trusts_remote_code=False))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "flash-attn 2 does not import")
        try:
            patch()
            yield
        finally:
            for name, module in list(sys.modules.items()):
                if name.partition(".")[0] == "openrlhf":
                    vars(module).update({key: rebound[key] for key in rebound.keys() & vars(module).keys()})
