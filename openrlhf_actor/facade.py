"""What the Actor and the value models have in common."""

import os
from typing import Any

from peft import PeftModel
from torch import nn

from .checks import check_flag
from .hf.unwrap import base_model, unwrapped
from .layers import checkpointing
from .loading import LoadOptions, load
from .prepare import Preparation


class Facade(nn.Module):
    """Holds a loaded `model`, which a trainer may replace with a wrapper, and the settings of its layout."""

    def __init__(
        self, source: str | os.PathLike[str] | nn.Module, options: LoadOptions, share_prefixes: bool | None
    ) -> None:
        super().__init__()
        self.packing_samples = bool(options.packing_samples)
        self.share_prefixes = None if share_prefixes is None else check_flag("share_prefixes", share_prefixes)
        if share_prefixes and not self.packing_samples:
            raise ValueError("share_prefixes=True shares tokens of a packed batch; pass packing_samples=True as well.")
        self.model, changes = load(source, options)
        self.training = unwrapped(self.model).training
        self.compile_layers = None if options.compile_layers is None else bool(options.compile_layers)
        self._attention = options.attention
        self._preparation = Preparation(changes)

    def gradient_checkpointing_enable(
        self,
        gradient_checkpointing_kwargs: dict[str, Any] | None = None,
        *,
        keep_layers: int = 0,
        offload: bool = False,
    ) -> None:
        """Recomputes each layer in backward, but for the last `keep_layers`. Not reentrant unless told so.

        It applies whenever gradients are recorded, in evaluation mode too. `offload` keeps the layers' inputs in host
        memory and runs long batches through the MLPs in tiles, for the longest sequences.
        """
        with self._preparation.reporting():
            checkpointing.enable(base_model(self.model), gradient_checkpointing_kwargs, keep_layers, offload)

    def gradient_checkpointing_disable(self) -> None:
        """Keeps every layer's activations for backward."""
        checkpointing.disable(base_model(self.model))

    def print_trainable_parameters(self) -> None:
        """Prints how many parameters are trained, and how many there are."""
        trainable, total = PeftModel.get_nb_trainable_parameters(unwrapped(self.model))
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {100 * trainable / total:.4f}")
