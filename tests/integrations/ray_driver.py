"""Stands where `openrlhf.cli.train_ppo_ray` does: the launcher runs it, and it starts a local Ray itself."""

import os
import sys
from inspect import unwrap
from types import SimpleNamespace
from unittest import mock

import ray
import torch
from openrlhf.trainer.ray.launcher import ReferenceModelActor
from openrlhf.trainer.ray.ppo_critic import CriticModelActor

import openrlhf_actor

from ..loading.helpers import saved, stock
from ..oracle import one_at_a_time, ragged_batch


@ray.remote
def bystander():
    """As vLLM's workers, which must stay clean."""
    return [name for name in ("torch", "deepspeed", "openrlhf") if name in sys.modules], os.environ["THEIRS"]


def inspect(worker):
    from openrlhf.models import model
    from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    patched = ActorPPOTrainer.broadcast_to_vllm, DeepspeedStrategy.setup_ring_attn, model._get_critic_model
    assert all(function.__globals__["__name__"].startswith("openrlhf_actor.") for function in patched)
    assert not any(hasattr(function.__wrapped__, "__wrapped__") for function in patched)
    unwrapped = DeepspeedStrategy._unwrap_model(SimpleNamespace(_unwrap_model=type), worker.model)
    return isinstance(worker.model, openrlhf_actor.Actor), worker.model.trusts_remote_code, unwrapped.__name__


def inspect_critic(worker, folder):
    """Ray pickles a worker's class by value, so its methods have globals of their own."""
    build = unwrap(worker.init_model_from_pretrained).__globals__["get_llm_for_sequence_regression"]
    offload = unwrap(worker.offload_states).__globals__["offload_deepspeed_states"]
    from openrlhf.utils.deepspeed import DeepspeedStrategy, deepspeed

    patched = offload, DeepspeedStrategy.save_ckpt
    assert all(function.__globals__["__name__"].startswith("openrlhf_actor.") for function in patched)
    critic = build(folder, "critic", init_value_head=True, attn_implementation="flash_attention_2")
    return isinstance(critic, openrlhf_actor.Critic) and isinstance(critic, deepspeed.Actor)


def on_the_cpu():
    vars(torch.cuda)["current_device"] = lambda: "cpu"


def strategy():
    """The real one needs a GPU, and is tested without Ray."""
    options = {"experts_implementation": None, "load_in_4bit": False, "use_liger_kernel": False}
    ds = SimpleNamespace(attn_implementation="flash_attention_2", param_dtype="fp32", packing_samples=True, **options)
    return SimpleNamespace(
        args=SimpleNamespace(ds=ds, ref=SimpleNamespace(offload=False), rollout=SimpleNamespace(temperature=0.7)),
        setup_distributed=on_the_cpu,
        get_ds_eval_config=lambda offload: None,
        print=repr,
        prepare=lambda model: model,
        ring_attn_group=None,
    )


def main(folder):
    # The dashboard's process starts even when it is turned off, and asks cloud metadata servers where it runs.
    with mock.patch("ray._private.services.start_api_server", return_value=("", None)):
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            resources={"TPU": 0},  # or a TPU, if found, is looked up on a metadata server
            include_dashboard=False,
            object_store_memory=80 << 20,
            runtime_env={
                "env_vars": {"THEIRS": "kept"},
                "worker_process_setup_hook": "tests.integrations.stand_ins.install",
            },
        )
    try:
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert ray.get(bystander.remote()) == ([], "kept")
        worker = ReferenceModelActor.options(num_gpus=0).remote(1, 0, "127.0.0.1", 1)  # the port is never dialled
        ray.get(worker.init_model_from_pretrained.remote(strategy(), str(saved(folder))))
        assert ray.get(worker.__ray_call__.remote(inspect)) == (True, True, "LlamaForCausalLM")
        sequences, mask = ragged_batch()
        got = ray.get(worker.forward.remote(sequences, mask[:, 1:], mask))
        torch.testing.assert_close(
            got.double(), one_at_a_time(stock(folder), sequences, mask, 0.7)[0], atol=1e-4, rtol=0
        )
        worker_class = CriticModelActor.__ray_actor_class__  # run in the same process, since another is slow to start
        assert ray.get(worker.__ray_call__.remote(lambda _: inspect_critic(worker_class, folder)))
        print("the worker matches")
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
