"""Every change that loading makes to a model, as one ordered list of steps."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..hf.encoder import freeze_encoder
from ..hf.structure import adapter_layers, decoder_layers
from ..hf.unwrap import base_model
from ..layers import attention, checkpointing, compilable, liger, lm_head, lora, lora_linear, moe
from . import value_head
from .adapter import add_saved
from .checkpoint import SavedAdapter
from .new_adapter import add_dropout, add_new
from .options import LoadOptions


@dataclass
class Build:
    """A model on its way through the steps."""

    model: Any  # the transformers model, or a peft model around it
    options: LoadOptions
    attention: str | None  # the implementation to ask for
    adapter: SavedAdapter | None
    dry_run: bool = False  # the model is a copy without weights

    @property
    def base(self) -> Any:
        return base_model(self.model)


def _attention(build: Build) -> str | None:
    attention.install(build.base, build.attention, build.options.packing_samples)
    return "attention runs over packed segments" if attention.is_installed(build.base) else None


def _experts_kernel(build: Build) -> str | None:
    if (name := build.options.experts_implementation) is None:
        return None
    moe.set_implementation(build.base, name)
    return f"experts run transformers' {name!r} kernel"


def _adapter(build: Build) -> str | None:
    base, training = build.base, build.base.training
    if build.adapter is not None:
        build.model = add_saved(base, build.adapter)
        if build.options.lora_rank and getattr(build.adapter.config, "target_parameters", None):
            add_dropout(build.model, float(build.options.lora_dropout))
        build.model.train(training)
        lora.note_origin(build.model, "folder")
    elif build.options.lora_rank:
        build.model = add_new(base, build.options).train(training)
        lora.note_origin(build.model, "new")
    if build.options.value_head is not None and (build.adapter is not None or build.options.lora_rank):
        value_head.widen(build.model)
    return f"{count} have an adapter" if (count := len(adapter_layers(base))) else None


def _lean_lora(build: Build) -> str | None:
    count = lora_linear.install(build.base)
    return f"{count} adapters compute in their layer's type" if count else None


def _frozen_encoder(build: Build) -> str | None:
    if not build.options.freeze_visual_encoder:
        return None
    freeze_encoder(build.base)
    return "the visual encoder is frozen"


def _liger(build: Build) -> str | None:
    if build.options.use_liger_kernel:
        liger.check_model(build.base)
    if build.dry_run:  # applying it imports Liger, whose absence is reported apart
        return None
    if build.options.use_liger_kernel:
        liger.apply(build.base)
    if liger.is_applied(build.base):
        return f"{len(decoder_layers(build.base))} decoder layers run Liger's kernels"
    fix = (
        "they need use_liger_kernel=True and a GPU" if liger.supports(build.base) else "they do not support this model"
    )
    return f"norms and MLPs run transformers' code, not Liger's faster kernels: {fix}"


def _checkpointing(build: Build) -> str | None:
    count = checkpointing.adopt(build.base)  # a built model may come with it
    return f"{count} came with checkpointing on" if count else None


def _compile(build: Build) -> str | None:
    reason = compilable.install(build.base, build.options.compile_layers, build.options.packing_samples)
    return reason and f"not compiled: {reason}"


def _zero3_leaves(build: Build) -> str | None:
    count = moe.mark_leaves(build.model)
    return f"ZeRO-3 would gather each of {count} blocks of experts whole" if count else None


def _no_repacking(build: Build) -> str | None:
    # On a CPU, bitsandbytes would repack a 4-bit weight in its first no-grad forward, and get later gradients wrong.
    quantized = [module for module in build.model.modules() if hasattr(module, "support_avx512bf16_for_cpu")]
    for module in quantized:
        vars(module)["support_avx512bf16_for_cpu"] = False
    return f"{len(quantized)} hold 4-bit weights" if quantized else None


def _head(build: Build) -> str | None:
    return None if lm_head.install(build.model) is None else "the output layer takes the Actor's requests"


# Each changes `build.model` and says what is now in use, or raises. Adapters come before the steps that look for them.
STEPS: list[Callable[[Build], str | None]] = [
    _attention,
    _experts_kernel,
    _adapter,
    _lean_lora,
    _frozen_encoder,
    _liger,
    _checkpointing,
    _compile,
    _zero3_leaves,
    _no_repacking,
    _head,
]
