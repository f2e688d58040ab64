"""A forward's inputs for each token beside its id: their checks, their part in sharing, and their place in a layout."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..checks import check_token_ids
from ..distributed.group import Ring
from ..layers.routers import Routers
from ..layout import Batch, Layout
from ..layout.batch import Indices
from ..layout.upload import upload
from ..probe import Capabilities
from .request import ForwardRequest, Inputs

_HEAD_IDS = ("score_ids", "support_ids")


class TokenInputs(NamedTuple):
    """Those inputs, checked, and without padding."""

    head_ids: dict[str, Tensor]  # by name, (scored tokens, K)
    routers: Routers | None  # if routes are recorded or replayed
    routes: Tensor | None  # (T, L, K)

    @staticmethod
    def read(inputs: Inputs, request: ForwardRequest, batch: Batch, capabilities: Capabilities) -> "TokenInputs":
        width = batch.shape[1] - 1 if inputs.action_mask is None else inputs.action_mask.shape[1]
        given = {name: ids for name in _HEAD_IDS if (ids := getattr(inputs, name)) is not None}
        head_ids = {name: _read_ids(name, ids, batch, width, capabilities) for name, ids in given.items()}
        if inputs.routed_experts is not None:
            routers = Routers.of(capabilities.model, "routed_experts")
            return TokenInputs(head_ids, routers, _read_routes(inputs.routed_experts, batch, routers))
        routers_wanted = Routers.of(capabilities.model, "return_routed_experts") if request.routed_experts else None
        return TokenInputs(head_ids, routers_wanted, None)

    def distinguish(self, batch: Batch) -> Batch:
        """Returns the batch with keys that keep copies of a prefix apart wherever these inputs differ."""
        if self.routes is not None:
            batch = batch.distinguished_by(_hashes(self.routes.flatten(1)))
        if self.head_ids:
            keys = sum(_hashes(ids, seed=_HEAD_IDS.index(name)) for name, ids in self.head_ids.items())
            batch = replace(batch, head_keys=np.asarray(keys))
        return batch


def for_rows(values: Tensor, layout: Layout, ring: Ring | None) -> Tensor:
    """The batch's (scored tokens, ...) to this rank's (M, ...), as `layout.rows`."""
    first = 0 if ring is None else ring.rank * layout.row_capacity
    return _select(values, layout.results - first, len(layout.rows), len(layout.rows))


def for_tokens(values: Tensor, layout: Layout, ring: Ring | None, length: int) -> Tensor:
    """The batch's (T, ...) to this rank's (length, ...), as `layout.input_ids`, flat, and any rows after those."""
    first = 0 if ring is None else ring.rank * layout.input_ids.size
    return _select(values, layout.packed_index - first, layout.input_ids.size, length)


def _select(values: Tensor, places: Indices, limit: int, length: int) -> Tensor:
    """Puts each of `values` at its place, if that is from 0 to below `limit`. Fillers get 0, or -1 for integers."""
    sources, mine = np.full(length, len(values)), np.flatnonzero((places >= 0) & (places < limit))
    sources[places[mine]] = mine
    filler = values.new_full((1, *values.shape[1:]), 0 if values.is_floating_point() else -1)
    return torch.cat([values, filler])[upload(sources, values.device)]


def _read_ids(name: str, ids: Tensor, batch: Batch, width: int, capabilities: Capabilities) -> Tensor:
    """Checks ids (B, width, K), and returns those of the scored tokens. Other columns may hold anything."""
    (rows, length), shape = batch.shape, tuple(check_token_ids(name, ids).shape)
    if len(shape) != 3 or shape[:2] != (rows, width) or not shape[2]:
        raise ValueError(
            f"{name} has shape {shape}; pass ({rows}, {width}, K): at least one id for each column of the "
            "log-probabilities, padded with -1."
        )
    row, column = np.divmod(batch.batch_index[batch.scored], length)
    ids = ids.long()[upload(row, ids.device), upload(column - (length - width), ids.device)]
    vocab_size = capabilities.limits.labels or 0
    if (outside := (ids < -1) | (ids >= vocab_size)).any():
        raise ValueError(
            f"{name} holds {int(ids[outside][0])}, outside the model's vocabulary of {vocab_size}; "
            f"use ids from 0 to {vocab_size - 1}, and -1 to pad."
        )
    return ids


def _read_routes(routes: Tensor, batch: Batch, routers: Routers) -> Tensor:
    """Checks `routed_experts`, and returns those of the real tokens and the layers with experts, as int16."""
    (rows, length), shape = batch.shape, tuple(check_token_ids("routed_experts", routes).shape)
    sizes = [{rows}, {length - 1, length}, {len(routers.layers), routers.num_layers}, {routers.top_k}]
    if len(shape) != 4 or any(size not in allowed for size, allowed in zip(shape, sizes, strict=True)):
        wanted = ", ".join(" or ".join(map(str, sorted(allowed))) for allowed in sizes)
        raise ValueError(f"routed_experts has shape {shape}; pass (batch, tokens, layers, top_k), here ({wanted}).")
    if not routes.dtype.is_signed:
        routes = routes.to(torch.int16 if routes.dtype == torch.uint8 else torch.int64)
    if shape[2] != len(routers.layers):
        routes = routes[:, :, routers.layers]
    if shape[1] != length:
        routes = pad(routes, (0, 0, 0, 0, 0, 1), value=-1)
    routes = routes.flatten(0, 1)[upload(batch.batch_index, routes.device)]
    if len(routes) and any(not -1 <= (bad := end) < routers.num_experts for end in map(int, routes.aminmax())):
        raise ValueError(
            f"routed_experts holds {bad}, but the model has {routers.num_experts} experts; "
            f"use 0 to {routers.num_experts - 1}, or -1 to route freely."
        )
    routes = routes.to(torch.int16)
    wrong = (routes < 0).any(2)
    for offset in range(1, routers.top_k):
        wrong |= (routes[..., offset:] == routes[..., :-offset]).any(2)
    if (wrong := wrong & (routes >= 0).any(2)).any():
        token, layer = wrong.nonzero()[0].tolist()
        row, column = divmod(int(batch.batch_index[token]), length)
        raise ValueError(
            f"routed_experts[{row}, {column}] holds {routes[token, layer].tolist()} for layer {routers.layers[layer]}; "
            f"pass {routers.top_k} different experts, or only -1 to route freely."
        )
    return routes


def _hashes(table: Tensor, seed: int = 0) -> Indices:
    """A 64-bit hash of each row of integers, on the host. Only that is copied from the device."""
    factors = np.random.default_rng(seed).integers(-(2**63), 2**63, table.shape[1], np.int64) | 1
    on_device = upload(factors, table.device)
    parts = [((part.long() + 2) * on_device).sum(1) for part in table.split(1 + (1 << 24) // table.shape[1])]
    return torch.cat(parts).cpu().numpy()
