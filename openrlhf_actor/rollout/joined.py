"""A pass over a decode layer's graph that joins the linear layers of one input: q, k and v, or gate and up."""

import operator
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from ..ops.linears import MOST_LAYERS, linears

_ATEN = torch.ops.aten
_VIEWS = (_ATEN.view.default, _ATEN.reshape.default)


class JoinLinears(CustomGraphPass):
    """Runs while the graph is still free of writes, so a product may move up to the first with the same input."""

    def __call__(self, graph: Graph) -> None:
        by_input: dict[tuple[Node, int], list[Node]] = {}
        for node in graph.nodes:
            if _is_linear(node):
                x = node.args[-2]
                by_input.setdefault((_viewed(x), x.meta["val"].shape[1]), []).append(node)
        for nodes in by_input.values():
            for first in range(0, len(nodes) - 1, MOST_LAYERS):
                _join(graph, nodes[first : first + MOST_LAYERS])

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,))


def _is_linear(node: Any) -> bool:
    """Whether it is `x @ weight.T`, perhaps with a bias, of a weight and a bias that the graph is given."""
    if node.target not in (_ATEN.mm.default, _ATEN.addmm.default) or node.kwargs:
        return False
    *biases, _, turned = node.args
    if turned.target is not _ATEN.permute.default or list(turned.args[1]) != [1, 0]:
        return False
    if any(tensor.op != "placeholder" for tensor in (turned.args[0], *biases)):
        return False
    depth, width = turned.meta["val"].shape
    return isinstance(depth, int) and all(bias.meta["val"].shape == (width,) for bias in biases)


def _viewed(node: Any) -> Node:
    return _viewed(node.args[0]) if node.target in _VIEWS else node


def _join(graph: Graph, nodes: list[Any]) -> None:
    weights = [node.args[-1].args[0] for node in nodes]
    biases = [node.args[0] if len(node.args) == 3 else None for node in nodes]
    with graph.inserting_before(nodes[0]):
        joined = graph.call_function(linears, (nodes[0].args[-2], weights, biases))
        results = [graph.call_function(operator.getitem, (joined, index)) for index in range(len(nodes))]
    joined.meta["val"] = [node.meta["val"] for node in nodes]
    for node, result in zip(nodes, results, strict=True):
        node.replace_all_uses_with(result, propagate_meta=True)
        graph.erase_node(node)
