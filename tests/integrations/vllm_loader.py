"""Loads the Actor's weights into vLLM's own model classes, on the CPU: `python -m tests.integrations.vllm_loader`.

Not in CI; docs/migration.md says how to install vLLM for it. No kernel runs. Each model is built as vLLM builds it and
filled one tensor at a time, as OpenRLHF's worker does. It must then equal one that was filled from files: the
checkpoint's without an adapter, and the merged folder's with one.
"""

import os
import sys
import tempfile
import traceback
from pathlib import Path

import torch

from openrlhf_actor import Actor

from ..loading.helpers import stir_adapter
from ..weights.folders import model_of, tensors_in, write_as_published

SIZES = {"hidden_size": 64, "vocab_size": 128}
FAMILIES = {
    "qwen3": {"tie_word_embeddings": True},
    "qwen3_moe": {},
    "mixtral": {},
    "deepseek_v3": {"num_nextn_predict_layers": 0, "topk_method": "noaux_tc"},
    "qwen3_vl_moe": {"architectures": ["Qwen3MoeForCausalLM"], "norm_topk_prob": True},
    "gemma3": {},
}


def start_vllm(store):
    """Selects the CPU platform, which the CUDA wheel also contains, and joins a group of one."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_OFFLINE="1", GLOO_SOCKET_IFNAME="lo", VLLM_HOST_IP="127.0.0.1")
    for kernel in "silu_and_mul", "gelu_tanh_and_mul", "gelu_and_mul":  # layers look them up as they are built
        if not hasattr(torch.ops._C, kernel):
            torch.library.define(f"_C::{kernel}", "() -> ()")
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    vllm.platforms.current_platform = CpuPlatform()
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel

    with set_current_vllm_config(VllmConfig()):
        init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        initialize_model_parallel()
    return vllm.__version__


def filled(folder, pairs):
    """vLLM's parameters for the model in `folder` after it has loaded `pairs`. What none of them reached is NaN."""
    from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype

    config = VllmConfig(
        model_config=ModelConfig(str(folder), dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True)
    )
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.no_grad():
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.fill_(torch.nan)
        for name, tensor in pairs:
            model.load_weights(weights=[(name, tensor)])
    return dict(model.named_parameters())


def check(family, folder):
    write_as_published(model_of(family, **SIZES, **FAMILIES[family]), folder / "base")
    got = filled(folder / "base", Actor(folder / "base").inference_weights(names="checkpoint"))
    torch.testing.assert_close(got, filled(folder / "base", tensors_in(folder / "base").items()), atol=0, rtol=0)

    actor = stir_adapter(Actor(folder / "base", lora_rank=4, target_modules="all-linear"))
    actor.save_pretrained(folder / "merged", merge=True)
    got = filled(folder / "base", actor.inference_weights(names="checkpoint"))
    assert not (missed := [name for name, parameter in got.items() if parameter.isnan().any()]), missed
    torch.testing.assert_close(got, filled(folder / "merged", tensors_in(folder / "merged").items()), atol=0, rtol=0)
    try:
        plain = filled(folder / "base", actor.inference_weights())
    except Exception as error:
        return f'loads; names="model" raises {type(error).__name__}'
    same = all(torch.equal(plain[name], parameter) for name, parameter in got.items())
    return f'loads; names="model" {"loads too" if same else "gives other weights"}'


def main():
    with tempfile.TemporaryDirectory() as folder:
        print("vLLM", start_vllm(Path(folder, "store")))
        failed = []
        for family in sys.argv[1:] or FAMILIES:
            try:
                print(f"{family}: {check(family, Path(folder, family))}", flush=True)
            except Exception:
                traceback.print_exc(limit=-4)
                failed.append(family)
    if failed:
        sys.exit(f"Failed: {failed}")


if __name__ == "__main__":
    main()
