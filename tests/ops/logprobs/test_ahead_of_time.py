"""The kernels compile for every supported GPU, with no GPU present."""

import pytest
import torch

from openrlhf_actor.ops.logprobs import LogitTransform
from openrlhf_actor.ops.logprobs.softmax import RowStats

pytest.importorskip("triton")
from openrlhf_actor.ops.attention.kernels import sum_rows
from openrlhf_actor.ops.logprobs.kernels import launch

from .ahead_of_time import SHARED_BYTES, compiling_for


def launch_everything(rows, dtype, transform, biased, columns=1000):
    hidden, weight = torch.zeros(rows, 1536, dtype=dtype), torch.zeros(columns, 1536, dtype=dtype)
    bias = torch.zeros(columns, dtype=dtype) if biased else None
    labels, shift, coefs = torch.zeros(rows, dtype=torch.long), torch.zeros(4, rows)[1], torch.zeros(3, rows)
    chunk = torch.zeros(rows, -(-columns // 256) * 256, dtype=dtype)[:, :columns]
    launch.label_scores(hidden, weight, bias, labels, transform)
    launch.max_scores(hidden, weight, bias, transform)
    launch.exp_sums(hidden, weight, bias, labels, shift, transform, None)
    launch.exp_sums(hidden, weight, bias, labels, shift, transform, chunk)
    launch.gradient_coefs(RowStats(*torch.zeros(4, rows)), transform, coefs[1:])
    launch.recompute_gradient(hidden, weight, bias, labels, shift, coefs, transform, chunk)
    launch.gradient_from_exp(chunk, labels, labels, coefs, chunk)
    launch.scale_rows(hidden, shift, dtype)
    sum_rows(hidden, labels, labels, hidden)
    logits = torch.zeros(2, rows, 1001, dtype=dtype)
    launch.logit_sums(logits, labels, transform)
    launch.logit_gradient(logits, labels, shift, coefs, transform, logits)


@pytest.mark.parametrize("capability", SHARED_BYTES)
@pytest.mark.parametrize(
    ("dtype", "softcap", "biased"),
    [
        (torch.bfloat16, None, False),
        pytest.param(torch.float16, None, True, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, 30.0, True, marks=pytest.mark.slow),
        (torch.float32, 30.0, True),
    ],
    ids=str,
)
def test_kernels_fit_shared_memory(capability, dtype, softcap, biased):
    with compiling_for(capability) as compiled:
        launch_everything(300, dtype, LogitTransform(softcap=softcap), biased)
    assert len(compiled) == 11
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_BYTES[capability], kernel.name


@pytest.mark.parametrize("capability", [80, 90])
def test_token_count_chunk_width_and_temperature_compile_nothing_new(capability):
    with compiling_for(capability) as compiled:
        for rows, columns, temperature in (300, 1000, 1.0), (1, 256, 0.7), (16, 1, 2.0), (37, 513, 1.0):
            launch_everything(rows, torch.bfloat16, LogitTransform(temperature=temperature), False, columns)
    assert len({kernel.hash for kernel in compiled}) == 11


@pytest.mark.parametrize(("capability", "dtype", "softcap"), [(89, torch.float32, 30.0), (90, torch.bfloat16, None)])
def test_the_readouts_kernels_compile_once_for_any_number_of_rows_and_ids(capability, dtype, softcap):
    transform, weight = LogitTransform(softcap=softcap), torch.zeros(1024, 1536, dtype=dtype)
    with compiling_for(capability) as compiled:
        for rows, width, beta in (300, 64, 0.5), (1, 1, 0.1):
            hidden, ids = torch.zeros(rows, 1536, dtype=dtype), torch.zeros(rows, width, dtype=torch.long)
            z, stats, chunk = torch.zeros(rows, 1024), torch.zeros(5, rows), torch.zeros(rows, 1024, dtype=dtype)
            launch.selected_scores(hidden, weight, None, ids, transform)
            launch.weighted_row_sums(weight, ids, stats, ids, hidden, add=True)
            launch.clear_columns(chunk, ids, rows)
            launch.logit_sums(z[None], ids, transform, z)
            launch.exp_sums(hidden, weight, None, ids, stats, transform, None, z)
            launch.largest(z, width)
            launch.group_scores(hidden, weight, None, ids, transform)
            launch.without_repeats(ids)
            launch.norms_and_kl(z, z, 1.0, beta)
            launch.kl_to_mixture(z, z, 1.0, 1.0, stats[:4], beta)
            launch.divergence_gradient(z, z, 1.0, 1.0, stats, beta, softcap is not None, stats[1], chunk)
    assert len({kernel.hash for kernel in compiled}) == 11
    assert all(kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_BYTES[capability] for kernel in compiled)
