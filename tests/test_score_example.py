"""examples/score.py with bad arguments."""

import runpy
import sys
from pathlib import Path

import pytest

from .loading.helpers import saved

SCRIPT = str(Path(__file__).parents[1] / "examples" / "score.py")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--temperature=0"], "temperature=0.0 is out of range; pass"),
        (["--temperature=nan"], "temperature=nan is out of range; pass"),
        (["--model=./absent"], "--model is './absent', which is not a folder; correct the path"),
        (["--model=./mamba"], "Turn packing off with --no-packing"),
    ],
)
def test_a_bad_argument_gets_a_message_and_no_traceback(arguments, message, tmp_path, monkeypatch, capsys):
    saved(tmp_path / "mamba", "mamba")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [SCRIPT, *arguments])
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(SCRIPT, run_name="__main__")
    assert message in capsys.readouterr().err
