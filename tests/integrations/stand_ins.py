"""Lets OpenRLHF import where flash-attn 2, vLLM or Ray is missing. Only for processes that a test starts.

This module loads no PyTorch, since a Ray worker runs `install` at start-up.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

# What OpenRLHF takes from each module as it is imported.
_NAMES = {
    "flash_attn": "",
    "flash_attn.bert_padding": "index_first_axis pad_input rearrange unpad_input",
    "flash_attn.utils": "",
    "flash_attn.utils.distributed": "all_gather",
    "aiohttp": "",  # for remote reward models
    "vllm": "SamplingParams",
    "vllm.inputs": "TokensPrompt",
    "vllm.utils": "random_uuid",
}
_RAY = {
    "ray": "init",
    "ray.util": "",
    "ray.util.placement_group": "PlacementGroup placement_group",
    "ray.util.scheduling_strategies": "PlacementGroupSchedulingStrategy",
}


class _Unused:
    def __init__(self, *args, **kwargs):
        raise NotImplementedError("The run exercises an import that has only a stand-in.")


def _add(modules):
    for name, members in modules.items():
        module = sys.modules[name] = ModuleType(name)
        vars(module).update(dict.fromkeys(members.split(), _Unused), __spec__=ModuleSpec(name, None), __path__=[])


def install():
    for name, members in _NAMES.items():  # one by one: flash-attn 4 installs `flash_attn` without version 2's modules
        if name not in sys.modules and find_spec(name) is None:
            _add({name: members})


def install_without_ray():
    """Ray's actors become plain classes."""
    for name in "transformers.modeling_utils", "datasets", "deepspeed":  # they look for the real packages
        importlib.import_module(name)
    install()
    _add(_RAY)
    vars(sys.modules["ray"]).update(remote=lambda cls=None, **_: cls or (lambda cls: cls), is_initialized=lambda: False)
