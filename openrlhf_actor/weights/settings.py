"""How the layers of a model differ, apart from their weights, from those that a config builds."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Conv1D

from ..hf.structure import is_adapter_layer
from ..hf.unwrap import peeled

# Keys of a config, and attributes of a layer, that do not change a score in evaluation mode.
HARMLESS = re.compile(
    r"_.*|architectures|auto_map|transformers_version|dtype|quantization_config|use_cache|return_dict|output_(attentions"
    r"|hidden_states|router_logits)|(pad|bos|eos)_token_id|pretraining_tp|gradient_checkpointing|id2label|label2id|p"
    r"|initializer_range|.*(dropout|pdrop|layerdrop|jitter|drop_prob|drop_path|loss_coef).*"
)
_NO_SETTING = re.compile(
    r"training|inplace|name_or_path|warnings_issued|loss_type|num_labels|.*tied_weights_keys|.*_implementation"
    r"|.*cache.*|rope_deltas"  # a forward sets these
    r"|.*vocab_size.*|num_embeddings|(in|out)_features"  # the weights' shapes tell these
)
# Packages whose layers compute what the stock ones do.
_STAND_INS = re.compile(
    r"(liger_kernel|kernels|bitsandbytes|peft|deepspeed|accelerate|apex|flash_attn|fla|transformer_engine|torchao"
    r"|torch\.distributed|transformers\.integrations)(\..*)?"
)
_READ_BY_MASKS = ("sliding_window", "attention_chunk_size", "is_causal")


def other_settings(base: Any, built: nn.Module) -> list[str]:
    """Describes each setting in which the layers of `base` differ from those of `built`."""
    return list(_differences(base, built, "", getattr(base, "is_quantized", False)))


def is_read_while_running(built: nn.Module, key: str) -> bool:
    """Whether a forward reads `key` from the config, so that a late edit has an effect."""
    reads = re.compile(rf"config(\.|, \"){re.escape(key)}\b")
    return key in _READ_BY_MASKS or any(reads.search(_forward_source(k)) for k in set(map(type, built.modules())))


def _forward_source(kind: type[nn.Module]) -> str:
    try:
        return inspect.getsource(kind.forward)
    except (OSError, TypeError):
        return ""


def _differences(live: nn.Module, built: nn.Module, path: str, quantized: bool) -> Iterator[str]:
    live = peeled(live)
    while is_adapter_layer(live):
        wrapper: Any = live
        live = peeled(wrapper.base_layer if "base_layer" in wrapper._modules else wrapper.original_module)
    same_kind = not path or _is_same_kind(type(live), type(built))
    if not same_kind and not _stands_in(live, built, quantized):
        yield f"{path[:-1]} is {type(live).__name__}, not {type(built).__name__}"
        return
    for name, value in vars(built).items():
        ours = vars(live).get(name, value)
        # A stand-in may give a name another meaning, but not that of a number such as a norm's epsilon.
        comparable = (same_kind or type(value) is float) and _is_plain(value) and _is_plain(ours)
        if comparable and _is_setting(built, name) and _listed(ours) != _listed(value):
            yield f"{path}{name} is {ours}, not {value}"
    for name in sorted(built._non_persistent_buffers_set):
        if _is_setting(built, name) and not _same_buffer(name, live._buffers.get(name), built._buffers.get(name)):
            yield f"{path}{name} has other values than the config gives"
    if same_kind and path:
        yield from _other_members(live, built, path)
    for name, child in built.named_children():
        if (ours := live._modules.get(name)) is not None:
            yield from _differences(ours, child, f"{path}{name}.", quantized)


def _is_same_kind(live: type[nn.Module], built: type[nn.Module]) -> bool:
    """Also a subclass that keeps the forward, as FSDP 2's do, or the model's own for another attention kernel."""
    is_own = live.forward.__module__ == built.__module__ and not built.__module__.startswith("torch.")
    return issubclass(live, built) and (live.forward is built.forward or is_own)


def _stands_in(live: nn.Module, built: nn.Module, quantized: bool) -> bool:
    if quantized and isinstance(built, nn.Linear | Conv1D):  # each format has a package of its own
        return True
    if type(built).__name__.endswith("BlockSparseAttention"):  # BigBird replaces it at a short input
        return type(live).__module__ == type(built).__module__
    # Liger rebinds transformers' classes, so either of the two may be its own.
    return any(_STAND_INS.fullmatch(type(module).forward.__module__) for module in (live, built)) or any(
        kind.__module__.startswith(("liger_kernel.", "bitsandbytes.")) for kind in (type(live), type(built))
    )


def _other_members(live: nn.Module, built: nn.Module, path: str) -> Iterator[str]:
    """Describes the optional parameters and submodules that only one of the two has."""
    ours, theirs = ({**vars(module), **module._parameters, **module._modules} for module in (live, built))
    if isinstance(built, nn.Sequential) and len(live._modules) != len(built._modules):
        yield f"{path[:-1]} has {len(live._modules)} layers, not {len(built._modules)}"
    for name in dict.fromkeys([*built._parameters, *built._modules, *live._parameters, *live._modules]):
        if name in ours and name in theirs and (ours[name] is None) != (theirs[name] is None):
            yield f"it has no {path}{name}" if ours[name] is None else f"it has {path}{name} to spare"


def _is_setting(layer: nn.Module, name: str) -> bool:
    rescales = bool(re.search("dynamic|longrope", str(vars(layer).get("rope_type"))))
    if name in ("original_max_seq_len", "max_position_embeddings"):
        return rescales
    if name.endswith("inv_freq") and rescales:  # each forward derives the others
        return name.endswith("original_inv_freq")
    if name == "padding_idx":  # elsewhere it only stops a gradient
        return hasattr(layer, "create_position_ids_from_input_ids")
    if name == "attention_type":  # BigBird leaves this one by itself at a short input
        return vars(layer)[name] != "block_sparse"
    if name == "layers_are_rescaled":  # in evaluation mode, RWKV divides the weights of its later layers in place
        config: Any = layer.config
        return bool(0 < config.rescale_every < config.num_hidden_layers)
    if name == "layer_idx":  # elsewhere it is a place in the cache
        return bool(vars(layer).get("scale_attn_by_inverse_layer_idx"))
    return not HARMLESS.fullmatch(name) and not _NO_SETTING.fullmatch(name)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple | dict):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)


def _listed(value: Any) -> Any:
    """A config's tuples are read back as lists."""
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value


def _same_buffer(name: str, live: Tensor | None, built: Tensor | None) -> bool:
    if live is None or built is None or live.is_meta or built.is_meta:
        return True
    if live.ndim != built.ndim or (live.shape != built.shape and name.endswith("inv_freq")):
        return False
    common = tuple(slice(min(sizes)) for sizes in zip(live.shape, built.shape, strict=True))  # tables of positions grow
    live, built = live[common].cpu(), built[common].cpu()
    if not live.is_floating_point():
        return torch.equal(live, built.to(live.dtype))
    # Casting a model rounds these buffers too, to bf16 or fp16 at worst.
    return torch.allclose(live.float(), built.to(live.dtype).float(), rtol=2**-7, atol=2**-24, equal_nan=True)
