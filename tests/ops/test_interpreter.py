"""The Triton kernels on the CPU. The interpreter is chosen when Triton is imported, hence the subprocesses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
SELECTIONS = {
    "linear": [
        "tests/ops/logprobs/test_linear.py",
        "-k",
        "not (every_plan or outside or 200_nats or backward_twice or budget)",
    ],
    "plans": [
        "tests/ops/logprobs/test_linear.py",
        "-k",
        "every_plan and bfloat16 or (200_nats or outside) and float32 and part",
    ],
    "streams": [
        "tests/ops/logprobs/test_logits.py",
        "tests/ops/attention/test_backends.py::test_plain_kernel[narrow-values]",
    ],
    "real weights": ["tests/scoring/test_real_weights.py", "-k", "no_gradient"],
}


@pytest.mark.parametrize("selection", [pytest.param(s, marks=[pytest.mark.hub] * ("real" in s)) for s in SELECTIONS])
def test_in_the_interpreter(selection):
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-W", "ignore", "-p", "no:cacheprovider", *SELECTIONS[selection]],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-5000:]
