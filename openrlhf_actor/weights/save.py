"""Writes a standard transformers or peft folder. Every rank gathers; rank 0 writes."""

import copy
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from ..checks import check_flag
from ..distributed.errors import together, world
from ..hf.clone import own_configs, structural_copy
from ..hf.structure import adapter_layers, configs
from ..hf.unwrap import base_model, unwrapped
from .atomic import check_kind, replacing
from .gather import Whole, whole_tensors
from .merge import check_mergeable, check_not_initial, merged, outermost_adapters, unties_head


def save(model: nn.Module, folder: str | os.PathLike[str], merge: bool) -> None:
    """Writes the adapter or the whole model to `folder`. Collective: a failure on one rank raises on all."""
    group = world()
    writes = group is None or dist.get_rank() == 0
    base = base_model(model)
    with together(group, "save_pretrained") as exchange:
        if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
            raise TypeError(f"folder={folder!r} is not a path; pass a string or a Path.")
        merge = check_flag("merge", merge)
        check_not_initial(model)
        as_adapter = bool(adapter_layers(model)) and not merge
        as_quantized = getattr(base, "is_quantized", False) and not as_adapter and not merge
        if not as_adapter and not as_quantized:
            check_mergeable(model)
        if writes:
            check_kind(Path(folder), as_adapter)
            if (
                adapter_layers(model)
                and base.name_or_path
                and Path(folder).resolve() == Path(base.name_or_path).resolve()
            ):
                raise ValueError(f"folder={str(folder)!r} holds the base model that the adapter needs; pass another.")
        exchange.mine = as_adapter, as_quantized
    if any(kind != exchange.everyone[0] for kind in exchange.everyone):
        raise ValueError("The ranks passed different values of merge; pass the same on every rank.")

    root = unwrapped(model) if as_adapter else base
    tensors = whole_tensors(model, root, _adapter_needs(root) if as_adapter else lambda name: not as_quantized)
    with together(group, "save_pretrained"):
        try:
            if writes:
                state = _on_host(tensors if as_adapter else merged(base, tensors))
        finally:
            deque(tensors, maxlen=0)  # the other ranks' whole part, and the rest of rank 0's after a failure
        if writes:
            with replacing(Path(folder)) as staging:
                if as_adapter:
                    _write_adapter(root, state, staging)
                else:
                    _write_model(base, None if as_quantized else state, staging)


def _on_host(tensors: Iterator[Whole]) -> dict[str, Whole]:
    """The names of a tied weight get one tensor, which is how transformers knows to write it once."""
    first: dict[int, Whole] = {}
    state = {}
    for item in tensors:
        if id(item.source) not in first:
            first[id(item.source)] = item._replace(tensor=item.tensor.cpu().contiguous())
        state[item.name] = first[id(item.source)]
    return state


def _adapter_needs(root: Any) -> Callable[[str], bool]:
    """Leaves out the big frozen matrices, so that they are not gathered. peft picks from the rest."""
    plain = structural_copy(root)
    ends = plain.get_input_embeddings(), plain.get_output_embeddings()
    frozen = {
        f"{name}.{key}"
        for name, module in plain.named_modules()
        if not any(module is end or module is getattr(end, "base_layer", None) for end in ends)
        for key, parameter in module._parameters.items()
        if parameter is not None and not parameter.requires_grad and key != "bias"
    }
    prefixes = tuple(prefix for prefix, _ in outermost_adapters(root))
    return lambda name: name not in frozen or _is_adapters(name, prefixes)


def _is_adapters(name: str, prefixes: tuple[str, ...]) -> bool:
    return name.startswith(prefixes) and name.split(".")[-2] not in ("base_layer", "original_module")


def _write_adapter(root: Any, state: dict[str, Whole], staging: Path) -> None:
    prefixes = tuple(prefix for prefix, _ in outermost_adapters(root))
    settings = getattr(root, "peft_config", {}).values()
    keeps_biases = any(getattr(config, "bias", "none") != "none" for config in settings)
    for name, item in state.items():
        kept = _is_adapters(name, prefixes) or _is_adapters(item.name, prefixes)
        if item.source.requires_grad and not kept and not (keeps_biases and name.endswith("bias")):
            raise ValueError(f"{name} is trained but is no part of the adapter, and would be lost; pass merge=True.")
    structural_copy(root).save_pretrained(str(staging), state_dict=_tensors(state))
    (staging / "README.md").unlink(missing_ok=True)  # peft's blank model card would replace the user's


def _write_model(base: Any, state: dict[str, Whole] | None, staging: Path) -> None:
    """Without `state`, the model as it is, quantized."""
    plain = structural_copy(base)  # saving edits the config
    own_configs(plain)
    for config in configs(plain):  # what a trainer may have set for training alone
        for name, value in ("use_cache", True), ("output_router_logits", False):
            if hasattr(config, name):
                setattr(config, name, value)
        if hasattr(config, "tie_word_embeddings") and unties_head(base):
            config.tie_word_embeddings = False
    if plain.can_generate():
        plain.generation_config = _savable(plain.generation_config)
    if getattr(plain, "_weight_conversions", None):  # saving reverses these
        plain._weight_conversions = [step for step in plain._weight_conversions if _is_the_models_own(step)]
    if state is not None:
        for name in "hf_quantizer", "hf_device_map", "_hf_peft_config_loaded":
            vars(plain).pop(name, None)
        for config in configs(plain):
            vars(config).pop("quantization_config", None)
    plain.save_pretrained(staging, state_dict=None if state is None else _tensors(state))
    if state is not None:  # transformers took the dtype from a live parameter, which may be an adapter's or a shard
        plain.config.dtype = max((item.tensor for item in state.values()), key=Tensor.numel).dtype
        plain.config.save_pretrained(staging)


def _is_the_models_own(conversion: Any) -> bool:
    """Not bitsandbytes' unpacking, which has no reverse, nor the renaming of an adapter that transformers loaded."""
    return not any(re.search("quant_state.bitsandbytes|base_model|lora_", name) for name in conversion.source_patterns)


def _savable(generation_config: Any) -> Any:
    """transformers loads sampling settings without `do_sample`, but then refuses to save them, or the weights."""
    config = copy.deepcopy(generation_config)
    if config.use_cache is False:
        config.use_cache = True
    try:
        config.validate(strict=True)
    except ValueError:
        text = config.to_json_string()
        config.save_pretrained = lambda folder: Path(folder, "generation_config.json").write_text(text, "utf-8")
    return config


def _tensors(state: dict[str, Whole]) -> dict[str, Tensor]:
    return {name: item.tensor for name, item in state.items()}
