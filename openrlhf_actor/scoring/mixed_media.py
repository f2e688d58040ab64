"""Lets a rank with no image take part in a sharded forward in which others have some.

Under ZeRO-3 and FSDP every rank must run the visual encoder if one does. So a rank with only text borrows the
smallest batch with images, as extra rows that it does not score and that therefore add nothing to any gradient.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from ..hf.placeholders import types_by_id
from ..hf.structure import model_name, text_config
from ..hf.unwrap import base_model
from ..vision.inputs import PER_TOKEN

_BY_TOKEN = ("input_ids", "attention_mask", *PER_TOKEN)


def find_source(model: nn.Module, ranks: list[list[int]], needs_own_aux_loss: bool) -> int | None:
    """The rank whose images the others borrow, if any must. `ranks` holds each one's encoder runs and tokens."""
    runs = {count for count, *_ in ranks}
    if len(runs) == 1:
        return None
    if len(runs - {0}) > 1 or needs_own_aux_loss or hasattr(text_config(base_model(model)), "cross_attention_layers"):
        raise ValueError(
            f"The ranks pass different kinds of media to {model_name(model)}, whose sharded "
            "weights need each encoder to run on all ranks or on none; give every rank the same kinds in a step."
        )
    return min((tokens, rank) for rank, (count, tokens, *_) in enumerate(ranks) if count)[1]


def broadcast(model: nn.Module, arguments: dict[str, Any], source: int, group: Any, device: torch.device) -> Any:
    """Returns the model's `arguments` on rank `source`, cut after the last placeholder."""
    sent: list[Any] = [None]
    if dist.get_rank(group) == source:
        sent[0] = {name: value.cpu() if isinstance(value, Tensor) else value for name, value in arguments.items()}
        columns = types_by_id(base_model(model).config, sent[0]["input_ids"].numpy()).nonzero()[1]
        stop = int(columns.max()) + 2 if len(columns) else None  # with the token that closes the image
        sent[0] |= {name: sent[0][name][:, :stop].clone() for name in _BY_TOKEN if name in arguments}
    dist.broadcast_object_list(sent, group=group, device=device, group_src=source)
    return sent[0]


def with_rows(arguments: dict[str, Any], borrowed: dict[str, Any], device: torch.device) -> dict[str, Any]:
    """`arguments` with the rows and the images of `borrowed`, which is no wider, after their own."""
    rows, width = arguments["input_ids"].shape
    joined = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in borrowed.items()}
    for name in joined.keys() & _BY_TOKEN:
        extra = pad(joined[name], (0, width - joined[name].shape[1]))
        if name == "input_ids":
            extra[:, joined[name].shape[1] :] = arguments["input_ids"][0, 0]  # a filler that is no placeholder
        joined[name] = torch.cat([arguments[name] if name in arguments else extra.new_zeros(rows, width), extra])
    return joined | {name: value for name, value in arguments.items() if name not in _BY_TOKEN}
