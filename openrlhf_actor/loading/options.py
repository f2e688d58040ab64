"""The constructor's options that shape the model, each checked on its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch

from ..checks import check_count, check_flag, check_positive

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_FLAGS = (
    "use_flash_attention_2",
    "bf16",
    "load_in_4bit",
    "packing_samples",
    "use_liger_kernel",
    "freeze_visual_encoder",
    "trust_remote_code",
)
# Keywords of from_pretrained, and the option that sets each.
_RESERVED = {
    "dtype": "param_dtype",
    "torch_dtype": "param_dtype",
    "attn_implementation": "attn_implementation",
    "experts_implementation": "experts_implementation",
    "device_map": "device_map",
    "load_in_4bit": "load_in_4bit",
    "trust_remote_code": "trust_remote_code",
}


@dataclass(frozen=True)
class HeadOptions:
    """A value model's `value_head_prefix` and `init_value_head`."""

    prefix: str
    init: bool

    def __post_init__(self) -> None:
        check_flag("init_value_head", self.init)
        if not isinstance(self.prefix, str) or not self.prefix.isidentifier():
            raise ValueError(f'value_head_prefix={self.prefix!r} is not a name for a layer; pass one such as "score".')


@dataclass(frozen=True)
class LoadOptions:
    use_flash_attention_2: bool = False
    bf16: bool = True
    load_in_4bit: bool = False
    lora_rank: int = 0
    lora_alpha: float = 16
    lora_dropout: float = 0
    target_modules: str | list[str] | None = None
    ds_config: dict[str, Any] | None = None
    device_map: Any = None
    packing_samples: bool = False
    use_liger_kernel: bool = False
    attn_implementation: str | None = None
    param_dtype: str | None = None
    experts_implementation: str | None = None
    freeze_visual_encoder: bool = False
    trust_remote_code: bool = False
    model_kwargs: dict[str, Any] | None = None
    compile_layers: bool | None = None
    value_head: HeadOptions | None = None  # None: a language model

    def __post_init__(self) -> None:
        if isinstance(name := self.use_flash_attention_2, str):
            raise TypeError(
                f"use_flash_attention_2={name!r} is not a flag; pass True or False, or attn_implementation={name!r}."
            )
        for flag in _FLAGS:
            check_flag(flag, getattr(self, flag))
        if self.compile_layers is not None:
            check_flag("compile_layers", self.compile_layers)
        for option in "attn_implementation", "param_dtype", "experts_implementation":
            _check_type(option, getattr(self, option), str, "a name")
        if self.param_dtype not in (None, *DTYPES):
            raise ValueError(f"param_dtype={self.param_dtype!r} is unknown; pass one of {list(DTYPES)}.")
        _check_type("device_map", self.device_map, (str, int, dict, torch.device), 'a device, a dict or "auto"')
        self._check_lora()
        self._check_dicts()

    def _check_lora(self) -> None:
        check_count("lora_rank", self.lora_rank)
        if self.lora_rank or self.lora_alpha != 0:  # scripts without LoRA often zero both
            check_positive("lora_alpha", self.lora_alpha)
        if isinstance(self.lora_dropout, bool) or not isinstance(self.lora_dropout, Real | float | int):
            raise TypeError(f"lora_dropout={self.lora_dropout!r} is not a number; pass a probability.")
        if not 0 <= self.lora_dropout < 1:
            raise ValueError(f"lora_dropout={self.lora_dropout!r} is out of range; pass at least 0 and less than 1.")
        targets = self.target_modules
        _check_type("target_modules", targets, (str, list, tuple, set), 'a list of module names or "all-linear"')
        if targets is None or (targets and isinstance(targets, str)):
            return
        if not targets or not all(name and isinstance(name, str) for name in targets):
            raise ValueError(f'target_modules={targets!r} is not a list of names; pass one, "all-linear" or None.')
        if "all-linear" in targets and len(targets) > 1:
            raise ValueError(f'target_modules={targets!r} mixes "all-linear" with names; pass one or the other.')

    def _check_dicts(self) -> None:
        _check_type("ds_config", self.ds_config, Mapping, "DeepSpeed's configuration as a dict")
        zero = (self.ds_config or {}).get("zero_optimization")
        _check_type('ds_config["zero_optimization"]', zero, Mapping, 'a dict such as {"stage": 3}')
        if self.zero_stage not in (0, 1, 2, 3):
            raise ValueError(f"ds_config has ZeRO stage {self.zero_stage!r}; pass 0, 1, 2 or 3.")
        _check_type("model_kwargs", self.model_kwargs, Mapping, "a dict of keywords for from_pretrained")
        for key in self.model_kwargs or {}:
            if key in _RESERVED:
                raise ValueError(f"model_kwargs holds {key!r}; pass the Actor's own option {_RESERVED[key]} instead.")

    @property
    def attention(self) -> str | None:
        """The attention that was asked for, if any."""
        return self.attn_implementation or ("flash_attention_2" if self.use_flash_attention_2 else None)

    @property
    def dtype(self) -> torch.dtype | None:
        """None: the checkpoint's own."""
        if self.param_dtype is None:
            return torch.bfloat16 if self.bf16 else None
        return DTYPES[self.param_dtype]

    @property
    def dtype_option(self) -> str:
        """The option that chose `dtype`, for messages."""
        return f"bf16={self.bf16!r}" if self.param_dtype is None else f"param_dtype={self.param_dtype!r}"

    @property
    def zero_stage(self) -> int:
        return ((self.ds_config or {}).get("zero_optimization") or {}).get("stage", 0)


def _check_type(name: str, value: object, kinds: Any, wanted: str) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, kinds)):
        raise TypeError(f"{name}={value!r} is a {type(value).__name__}; pass {wanted}, or None.")
