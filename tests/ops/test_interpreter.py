"""Runs the tests marked `interpreter` on the Triton kernels, on the CPU.

The interpreter is chosen when Triton is imported, hence the subprocesses.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
PYTEST = [sys.executable, "-m", "pytest", "-q", "-x", "-W", "ignore", "-p", "no:cacheprovider"]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        pytest.param("tests/ops/logprobs", 147, id="logprobs"),
        pytest.param("tests/ops/attention", 9, id="attention"),
        pytest.param("tests/ops/test_nucleus.py tests/ops/test_linears.py", 8, id="sampling"),
        pytest.param("tests/ops/recurrent/test_decode.py", 8, id="recurrent", marks=pytest.mark.slow),
        pytest.param(
            "tests/scoring/test_real_weights.py", 4, id="real-weights", marks=[pytest.mark.hub, pytest.mark.slow]
        ),
    ],
)
def test_in_the_interpreter(path, expected):
    run = subprocess.run(
        [*PYTEST, "-m", "interpreter", *path.split()],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "PYTEST_ADDOPTS": ""},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr[-2000:]
    summary = run.stdout.splitlines()[-1]
    assert re.findall(r"(\d+) passed", summary) == [str(expected)], f"expected {expected} marked tests: {summary}"
