"""Times the fused head beside its cuBLAS products alone and every peer: `python -m benchmarks.head`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from openrlhf_actor import linear_logprobs

from .measure import RESULTS, extra_gib, milliseconds, record

Head = Callable[[Tensor, Tensor, Tensor], Any]  # hidden, weight and labels to log-probs and entropy
SHAPES = [(1536, 151_936), (4096, 128_256)]
CASES = ["no grad", "frozen", "trained", "entropy"]
PEERS_UP_TO = 16_384  # tokens; OpenRLHF's logits alone would not fit at the next size


def ours() -> dict[str, Head]:
    default = partial(linear_logprobs, return_entropy=True)
    return {"ours": default, "ours, nothing saved": partial(default, max_saved_bytes=0)}


def peers() -> dict[str, Head]:
    import flash_attn.ops.triton.cross_entropy  # noqa: F401  (without it OpenRLHF silently takes a slower path)
    from liger_kernel.ops.fused_linear_scaled_cross_entropy import LigerFusedLinearScaledCrossEntropyFunction
    from openrlhf.models.utils import compute_entropy, log_probs_from_logits
    from trl.kernels import ChunkedLogProbFunction
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    def openrlhf(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
        logits = (hidden @ weight.T).float()
        entropy = compute_entropy(logits)
        return log_probs_from_logits(logits, labels), entropy

    def liger(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
        loss, entropy = LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, labels, return_entropy=True)
        return -loss, entropy

    def trl(hidden: Tensor, weight: Tensor, labels: Tensor) -> Any:
        return ChunkedLogProbFunction.apply(hidden, weight, None, labels, 1.0, 32768, None, 1.0, ("entropy",))[:2]

    return {"OpenRLHF": openrlhf, "verl": linear_cross_entropy, "Liger": liger, "TRL": trl}


def step(head: Head, case: str, hidden: Tensor, weight: Tensor, labels: Tensor, grad_outputs: Tensor) -> Any:
    """Entropy is always returned, and is in the loss only in the last case."""
    hidden = hidden.detach().requires_grad_(case != "no grad")
    weight = weight.detach().requires_grad_(case in ("trained", "entropy"))
    with torch.set_grad_enabled(case != "no grad"):
        values = head(hidden, weight, labels)
    if case != "no grad":
        used = 2 if case == "entropy" else 1
        torch.autograd.backward(list(values[:used]), list(grad_outputs[:used]))
    return values[0].detach(), values[1].detach(), hidden.grad, weight.grad


def products(count: int, hidden: Tensor, weight: Tensor, probabilities: Tensor) -> None:
    """The first `count` of the three products that any exact head needs. Power, and so speed, depends on the values."""
    for left, right in [(hidden, weight.T), (probabilities, weight), (probabilities.T, hidden)][:count]:
        torch.mm(left, right)


def exact(hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_p = (hidden @ weight.T).log_softmax(-1)
    return log_p.gather(1, labels[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def errors(heads: dict[str, Head], hidden: Tensor, weight: Tensor, labels: Tensor, grad_outputs: Tensor) -> Any:
    """Against float64, with the entropy in the loss: the largest error of a value, the relative error of a gradient."""
    wide, parts, grad_weight = weight.double(), [], 0
    for rows in torch.arange(len(labels), device="cuda").split(1024):
        *per_row, part = step(
            exact, "entropy", hidden[rows].double(), wide, labels[rows], grad_outputs[:, rows].double()
        )
        parts.append(per_row)
        grad_weight += part
    want = [*map(torch.cat, zip(*parts, strict=True)), grad_weight]
    names = "log_prob_error", "entropy_error", "hidden_grad_error", "weight_grad_error"
    for name, head in heads.items():
        got = step(head, "entropy", hidden, weight, labels, grad_outputs)
        largest = [(a - b).abs().max() for a, b in zip(got[:2], want[:2], strict=True)]
        relative = [(a - b).norm() / b.norm() for a, b in zip(got[2:], want[2:], strict=True)]
        values = [float(f"{float(value):.2g}") for value in largest + relative]
        yield {"head": name, "case": "error", **dict(zip(names, values, strict=True))}


def measure(heads: dict[str, Head], tokens: int, width: int, vocabulary: int, rounds: int) -> list[dict[str, Any]]:
    torch.manual_seed(0)
    hidden = torch.randn(tokens, width, device="cuda").bfloat16()
    weight = (torch.randn(vocabulary, width, device="cuda") * 4 / width**0.5).bfloat16()  # logits spread by 4
    inputs = hidden, weight, torch.randint(vocabulary, (tokens,), device="cuda"), torch.randn(2, tokens, device="cuda")
    cases = {(name, case): partial(step, head, case, *inputs) for name, head in heads.items() for case in CASES}
    if tokens <= PEERS_UP_TO:
        probabilities = (hidden @ weight.T).softmax(-1)
        for count, name in enumerate(CASES[:3], 1):
            cases["cuBLAS products alone", name] = partial(products, count, hidden, weight, probabilities)
    for case in cases.values():
        case()
    memory = {key: extra_gib(case) for key, case in cases.items()}
    times = milliseconds(cases, *((rounds, 3) if tokens <= PEERS_UP_TO else (1, 1)))
    shape = {"tokens": tokens, "hidden": width, "vocabulary": vocabulary}
    rows = [{**shape, "head": key[0], "case": key[1], "ms": times[key], "gib": memory[key]} for key in cases]
    if tokens == PEERS_UP_TO:
        rows += [shape | row for row in errors(heads, *inputs)]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[16_384, 1024, 163_840])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=RESULTS / "head.json")
    args = parser.parse_args()
    everyone, rows = ours() | peers(), []
    for tokens in args.tokens:
        for shape in SHAPES:
            torch.compiler.reset()  # OpenRLHF's entropy is compiled for each shape, at its fastest
            measured = measure(everyone if tokens <= PEERS_UP_TO else ours(), tokens, *shape, args.rounds)
            print(*(" ".join(map(str, row.values())) for row in measured), sep="\n", flush=True)
            rows += measured
    record(args.out, rows, ["openrlhf", "verl", "liger-kernel", "trl"], rounds=args.rounds)


if __name__ == "__main__":
    main()
