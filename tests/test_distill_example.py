"""examples/distill.py."""

import re
import runpy
import sys
from pathlib import Path

import pytest

SCRIPT = str(Path(__file__).parents[1] / "examples" / "distill.py")


def test_prompts_are_read_once_each(tmp_path):
    read_prompts, path = runpy.run_path(SCRIPT)["read_prompts"], tmp_path / "prompts.txt"
    path.write_bytes("\ufeffOne\r\n\r\n 24 °C \nOne".encode())
    assert read_prompts(path) == ["One", "24 °C"]
    path.write_text("One\nOne\n")
    with pytest.raises(ValueError, match="holds 1 prompts"):
        read_prompts(path)


@pytest.mark.hub
@pytest.mark.slow
def test_it_brings_distilgpt2_closer_to_gpt2(monkeypatch, capsys):
    options = "--steps 3 --batch-size 4 --samples 1 --max-new-tokens 4 --held-out 4"
    monkeypatch.setattr(sys, "argv", [SCRIPT, *options.split()])
    runpy.run_path(SCRIPT, run_name="__main__")
    printed = capsys.readouterr()
    before, after = map(float, re.search(r"the first samples: (\S+) -> (\S+)", printed.out).groups())
    assert after < 0.9 * before
    assert "3/3" in printed.err
