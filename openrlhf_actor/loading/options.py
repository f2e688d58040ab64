"""The constructor's options that shape the model."""

from dataclasses import dataclass
from typing import Any

import torch

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclass(frozen=True)
class LoadOptions:
    use_flash_attention_2: bool
    bf16: bool
    load_in_4bit: bool
    lora_rank: int
    lora_alpha: float
    lora_dropout: float
    target_modules: str | list[str] | None
    ds_config: dict[str, Any] | None
    device_map: Any
    packing_samples: bool
    use_liger_kernel: bool
    attn_implementation: str | None
    param_dtype: str | None
    experts_implementation: str | None
    freeze_visual_encoder: bool
    trust_remote_code: bool
    model_kwargs: dict[str, Any] | None

    @property
    def attention(self) -> str | None:
        """The attention that was asked for, if any."""
        return self.attn_implementation or ("flash_attention_2" if self.use_flash_attention_2 else None)

    @property
    def dtype(self) -> torch.dtype | str:
        if self.param_dtype is None:
            return torch.bfloat16 if self.bf16 else "auto"
        if self.param_dtype not in _DTYPES:
            raise ValueError(f"param_dtype={self.param_dtype!r} is unknown; pass one of {list(_DTYPES)}.")
        return _DTYPES[self.param_dtype]
