"""`linears` against float64."""

import pytest
import torch

from openrlhf_actor.ops.linears import linears


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("rows", "depth", "widths", "dtype"),
    [
        (1, 256, (64, 32), torch.bfloat16),
        (35, 200, (70, 9, 33), torch.float16),
        (17, 72, (16_300, 100), torch.bfloat16),
        (130, 64, (16, 16, 16), torch.bfloat16),
    ],
)
def test_each_result_is_the_exact_one_rounded_once(rows, depth, widths, dtype, device):
    x = torch.randn(rows, depth, device=device).to(dtype)
    weights = [torch.randn(width, depth, device=device).to(dtype) for width in widths]
    biases = [None if i == 1 else torch.randn(width, device=device).to(dtype) for i, width in enumerate(widths)]
    for got, weight, bias in zip(linears(x, weights, biases), weights, biases, strict=True):
        exact = x.double() @ weight.double().T + (0 if bias is None else bias.double())
        assert got.dtype == dtype
        torch.testing.assert_close(got.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@pytest.mark.interpreter
def test_strided_operands_are_read_where_they_lie(device):
    x, weight = (torch.randint(-3, 3, (16, 32), device=device).bfloat16() for _ in range(2))
    for operands in (x[:, ::2], weight[:, ::2].contiguous()), (x[:, :16].contiguous(), weight[:, :16].T):
        got = linears(operands[0], [operands[1]] * 2, [None, None])
        assert torch.equal(got[1].double(), operands[0].double() @ operands[1].double().T)


@pytest.mark.parametrize("widths", [(1536, 256, 256), (8960, 8960)])
def test_the_kernel_compiles_once_and_fits_a_small_card(widths):
    kernels = pytest.importorskip("openrlhf_actor.ops.linears_kernels")
    from .logprobs.ahead_of_time import compiling_for

    layers = [(torch.empty(width, 1536, dtype=torch.bfloat16), None) for width in widths]
    with compiling_for(89) as compiled:
        for rows in 1, 64:
            kernels.multiply(torch.empty(rows, 1536, dtype=torch.bfloat16), layers)
    assert len({kernel.hash for kernel in compiled}) == 1 and compiled[0].metadata.shared <= 99 << 10
