"""Times top-k, scored ids, supports and divergences beside their peers: `python -m benchmarks.readouts`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from openrlhf_actor import linear_divergence
from openrlhf_actor.ops.logprobs import Head, LogitTransform, read_head

from .measure import RESULTS, extra_gib, milliseconds, record

K = 64
BETAS = {"reverse-kl": 1.0, "forward-kl": 0.0, "jsd": 0.5}
CASES = ["top-k", "scored", "support", *BETAS]


class Data(NamedTuple):
    """The inputs of every case. All but the weights have a row for each token."""

    hidden: Tensor
    teacher_hidden: Tensor
    labels: Tensor
    ids: Tensor  # the student's K likeliest tokens; the label is one of them
    grad_ids: Tensor
    weight: Tensor
    teacher_weight: Tensor

    def rows(self, index: slice) -> "Data":
        return Data(*(tensor[index] for tensor in self[:5]), *self[5:])


Readout = Callable[[Data], Tensor]


def draw(tokens: int, width: int, teacher_width: int, vocabulary: int, device: str) -> Data:
    torch.manual_seed(0)
    hidden, teacher_hidden = (torch.randn(tokens, size, device=device).bfloat16() for size in (width, teacher_width))
    weight, teacher_weight = (  # logits spread by 4
        (torch.randn(vocabulary, size, device=device) * 4 / size**0.5).bfloat16() for size in (width, teacher_width)
    )
    ids = torch.cat([(rows @ weight.T).topk(K).indices for rows in hidden.split(2048)])
    labels = ids.gather(1, torch.randint(K, (tokens, 1), device=device))[:, 0]
    return Data(hidden, teacher_hidden, labels, ids, torch.randn(tokens, K, device=device), weight, teacher_weight)


def ours(case: str, data: Data) -> Tensor:
    """What an Actor's head runs, so the labels' log-probabilities are computed beside top-k and scored ids."""
    if case in BETAS:
        return linear_divergence(data.hidden, data.weight, data.teacher_hidden, data.teacher_weight, beta=BETAS[case])
    read = partial(read_head, Head(data.hidden, data.weight, None, LogitTransform()), data.labels)
    if case == "top-k":
        return read(top_k=K)["top_log_probs"]
    return read(score_ids=data.ids)["score_log_probs"] if case == "scored" else read(support_ids=data.ids)["log_probs"]


def plain(case: str, data: Data) -> Tensor:
    """Full logits, in the inputs' dtype, and a softmax in at least fp32. In float64 this is the oracle."""
    wide, logits = torch.promote_types(data.hidden.dtype, torch.float32), data.hidden @ data.weight.T
    if case == "support":
        log_p = logits.gather(1, data.ids).log_softmax(-1, dtype=wide)
        return log_p.where(data.ids == data.labels[:, None], 0).sum(1)
    if case == "top-k":  # the selection is faster on 16 bits
        return logits.log_softmax(-1, dtype=wide).gather(1, logits.topk(K).indices)
    log_p = logits.log_softmax(-1, dtype=wide)
    if case == "scored":
        return log_p.gather(1, data.ids)
    log_q, beta = (data.teacher_hidden @ data.teacher_weight.T).log_softmax(-1, dtype=wide), BETAS[case]
    if beta in (0, 1):
        return _kl(log_p, log_q) if beta else _kl(log_q, log_p)
    log_m = torch.lerp(log_p.exp(), log_q.exp(), beta).log()
    return beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def chunked(case: str, data: Data) -> Tensor:
    return torch.cat([plain(case, data.rows(slice(at, at + 4096))) for at in range(0, len(data.labels), 4096)])


def trl(case: str, data: Data) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    student = data.hidden, data.weight, None
    if case in BETAS:
        return ChunkedDivergenceFunction.apply(*student, data.teacher_hidden, data.teacher_weight, None, BETAS[case])[0]
    ids = (None, data.ids) if case == "scored" else (data.ids, None)
    results = ChunkedLogProbFunction.apply(*student, data.labels, 1.0, 32768, None, 1.0, (), *ids)
    return results[5 if case == "scored" else 0]


def liger(case: str, data: Data) -> Tensor:
    """Gives only the mean over tokens, which lets it form the gradients in forward."""
    from liger_kernel.transformers import LigerFusedLinearJSD

    return LigerFusedLinearJSD(BETAS[case])(data.hidden, data.weight, data.teacher_hidden, data.teacher_weight, None)


def readouts(case: str, with_peers: bool) -> dict[str, Readout]:
    peers = (
        {"PyTorch": chunked} | ({} if case == "top-k" else {"TRL": trl}) | ({"Liger": liger} if case in BETAS else {})
    )
    return {name: partial(run, case) for name, run in ({"ours": ours} | (peers if with_peers else {})).items()}


def step(readout: Readout, case: str, data: Data, tokens: int) -> list[Tensor]:
    """Returns the values and, but for top-k, the gradients of a trained head. The loss is a mean over `tokens`."""
    if case == "top-k":
        with torch.no_grad():
            return [readout(data)]
    leaves = data.hidden.detach().requires_grad_(), data.weight.detach().requires_grad_()
    values = readout(data._replace(hidden=leaves[0], weight=leaves[1]))
    if case in BETAS:
        loss = values.sum() / (tokens if values.ndim else 1)
    else:
        loss = (values * (data.grad_ids if case == "scored" else data.grad_ids[:, 0])).sum() / tokens
    return [values.detach(), *torch.autograd.grad(loss, leaves)]


def exact(case: str, data: Data) -> list[Tensor]:
    """`step` in float64."""
    wide, parts, grad_weight = Data(*(t.double() if t.is_floating_point() else t for t in data)), [], 0
    for at in range(0, len(data.labels), 1024):
        results = step(partial(plain, case), case, wide.rows(slice(at, at + 1024)), len(data.labels))
        parts.append(results[:2])
        grad_weight += sum(results[2:])
    return [*map(torch.cat, zip(*parts, strict=True)), *([] if case == "top-k" else [grad_weight])]


def errors(got: list[Tensor], want: list[Tensor]) -> dict[str, float]:
    """The largest error of a value, in nats, and the relative error of each gradient."""
    names = ["hidden_grad_error", "weight_grad_error"]
    found = {name: (a - b).norm() / b.norm() for name, a, b in zip(names, got[1:], want[1:], strict=False)}
    if got[0].ndim:
        found = {"value_error": (got[0] - want[0]).abs().max()} | found
    return {name: float(f"{float(value):.2g}") for name, value in found.items()}


def measure(case: str, data: Data, with_peers: bool, rounds: int) -> list[dict[str, Any]]:
    want, rows, runs = exact(case, data), {}, {}
    for name, readout in readouts(case, with_peers).items():
        run = partial(step, readout, case, data, len(data.labels))
        try:
            rows[name], runs[name] = errors(run(), want) | {"gib": extra_gib(run)}, run
        except Exception as error:
            rows[name] = {"failed": f"{type(error).__name__}: {error}"[:300]}
    del want
    times = milliseconds(runs, rounds, 2)
    return [{"case": case, "head": name, "ms": times.get(name), **row} for name, row in rows.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--hidden", type=int, default=1536)
    parser.add_argument("--teacher-hidden", type=int, default=4096)
    parser.add_argument("--vocabulary", type=int, default=151_936)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS / "readouts.json")
    args = parser.parse_args()
    shape = {name: getattr(args, name) for name in ("tokens", "hidden", "teacher_hidden", "vocabulary")}
    data, rows = draw(*shape.values(), "cuda"), []
    for case in args.cases:
        try:
            measured = measure(case, data, not args.no_peers, args.rounds)
        except torch.OutOfMemoryError as error:
            measured = [{"case": case, "failed": str(error)[:300]}]
        print(*measured, sep="\n", flush=True)
        rows += measured
        record(args.out, rows, ["liger-kernel", "trl"], **shape, ids=K, rounds=args.rounds)


if __name__ == "__main__":
    main()
