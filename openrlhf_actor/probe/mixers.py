"""Runs a hybrid model's first mixer on this package's operators, and on its own code, for comparison."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..layers import attention
from ..layers.metadata import AttentionMetadata, CannotPack
from ..layout import pack, read_batch
from ..layout.upload import upload


def unpacked_and_packed(
    run: Callable[..., Any], mixer: nn.Module, configs: list[Any], ids: Tensor
) -> tuple[Tensor, Tensor]:
    """The mixer's results for the rows of `ids`, as they are and with their prefix shared. Both are fp32 (B * T, H).

    The logits would not do: in 16 bits, other kernels' rounding grows from layer to layer, and changes routes.
    """
    layout, results = pack(read_batch(ids), share=True), []
    tokens, positions = (upload(t, ids.device) for t in (layout.input_ids, layout.segments.positions[None]))
    with mixer.register_forward_hook(lambda module, args, out: results.append(out.flatten(0, 1).float())):
        try:
            with attention.packed_masks(configs, AttentionMetadata(layout.segments, ids.device, "eager")):
                run(tokens, position_ids=positions, attention_mask=torch.ones_like(tokens))
        except (AttributeError, IndexError, TypeError) as error:
            raise CannotPack(f"its recurrent layers fail on a packed mask ({error})") from error
        packed = results[0][upload(layout.packed_index, results[0].device)]
        results.clear()
        run(ids)
    return results[0], packed
