"""Times training and sampling in Qwen3.5-2B's shape, beside the peers' recipes: `python -m benchmarks.hybrid`.

It needs fla-core, whose kernels every contender uses. They take some minutes to tune themselves on their first call.
"""

import argparse
import gc
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.models.qwen3_5 import modeling_qwen3_5

from .actors import PACKAGES, Baseline, PaddedBaseline, ours, with_liger
from .measure import RESULTS, busy_milliseconds, extra_gib, milliseconds, record
from .models import qwen3_5_2b
from .rollout import LOADS, N, gap, sample, timed
from .workloads import Batch, score, train, with_images, workload

Row = dict[str, Any]


def _give_the_peers_a_packed_convolution() -> None:
    """They would install causal-conv1d, which needs a CUDA compiler. Without one, samples would leak."""
    stock = modeling_qwen3_5.causal_conv1d_fn

    def convolve(x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **given: Any) -> Tensor:
        if "cu_seq_lens_q" not in given:
            return stock(x, weight, bias, activation=activation, **given)
        return causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=given["cu_seq_lens_q"])[0].mT

    modeling_qwen3_5.causal_conv1d_fn = convolve


def tree_packed(model: nn.Module, batch: Batch) -> nn.Module:
    from .tree import TreePacked, trl

    actor = TreePacked(model)
    trl.patch_tree_ops(actor.model, "linear_attention")
    actor.collate(batch)
    return actor


def steps(batch: Batch, contenders: dict[str, Callable[[], nn.Module]], rounds: int) -> Iterator[Row]:
    """`difference` is the mean distance of a contender's log-probs from the first's, which shows a wrong set-up."""
    cases, rows, first = {}, {}, None
    for name, build in contenders.items():
        actor = build()
        log_probs = score(actor, batch)
        first = log_probs if first is None else first
        cases[name] = partial(train, actor, batch)
        cases[name]()
        difference = round(float((log_probs - first)[batch.action_mask].abs().mean()), 4)
        rows[name] = {"actor": name, "difference": difference, "gib": extra_gib(cases[name])}
    times = milliseconds(cases, rounds, 1)
    rows["default"]["busy_ms"] = busy_milliseconds(cases["default"])
    return (rows[name] | {"ms": ms} for name, ms in times.items())


def text(load: str, rounds: int) -> Iterator[Row]:
    model = qwen3_5_2b()
    batch = workload(load, model.config.vocab_size)
    peers = {"OpenRLHF": partial(Baseline, model), "TRL": partial(tree_packed, model, batch)}
    return steps(batch, {"default": partial(ours, model), **peers}, rounds)


def images(rounds: int) -> Iterator[Row]:
    model = qwen3_5_2b(vision=True)
    batch = with_images(workload("grouped", model.config.text_config.vocab_size), model.config)
    return steps(batch, {"default": partial(ours, model), "OpenRLHF": partial(PaddedBaseline, model)}, rounds)


def sampling(rounds: int) -> Iterator[Row]:
    """The peer is `generate`, since `generate_batch` keeps no recurrent state. It is timed once."""
    model, load = qwen3_5_2b(), LOADS["64 rows"]
    actor, peer = ours(model), with_liger(model).eval()

    @sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION])  # cuDNN plans anew for each length
    def generate(new: int) -> None:
        prompts = load.prompts(model.config.vocab_size)
        options = {"do_sample": True, "top_k": 0, "num_return_sequences": N, "pad_token_id": 0, "eos_token_id": None}
        peer.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=new, **options)

    case = partial(sample, actor, model.config, load)
    gaps = gap(actor, case())
    generate(4)
    yield {"actor": "default", "ms": milliseconds({0: case}, rounds, 1, False)[0], "gib": extra_gib(case), **gaps}
    ms, gib = timed(partial(extra_gib, partial(generate, load.new)))
    yield {"actor": "generate", "ms": ms, "gib": gib}


WORKLOADS = {"grouped": partial(text, "grouped"), "long": partial(text, "long"), "images": images, "sampling": sampling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=RESULTS / "hybrid.json")
    args, rows, failed = parser.parse_args(), [], []
    _give_the_peers_a_packed_convolution()
    Baseline.exact_shapes = True
    for name in args.workloads:
        try:
            for row in WORKLOADS[name](args.rounds):
                rows.append({"workload": name, **row})
                print(rows[-1], flush=True)
                record(args.out, rows, [*PACKAGES, "fla-core"], rounds=args.rounds)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        gc.collect()
        torch.cuda.empty_cache()
    if failed:
        raise SystemExit(f"These workloads failed: {failed}")


if __name__ == "__main__":
    main()
