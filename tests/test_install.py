"""The package as users get it."""

import os
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.hub
CHECKS = """
assert log_probs.shape == action_mask.shape
assert all(p.grad.any() for p in actor.parameters())
import openrlhf_actor
print(openrlhf_actor.__file__)
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("source", [pytest.param("wheel", marks=pytest.mark.slow), "git"])
def test_an_installed_copy_runs_the_readme_s_example(source, tmp_path):
    clone, site, pip = tmp_path / "clone", tmp_path / "site", [sys.executable, "-m", "pip"]
    shutil.copytree(ROOT / "openrlhf_actor", clone / "openrlhf_actor", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "setup.py", "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, clone)
        target = next(tmp_path.glob("*.whl"))
    else:
        for step in "init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test":
            run("git", *step.split(), cwd=clone)
        target = f"git+{clone.as_uri()}"
    run(*pip, "install", "--no-deps", "--target", site, target)
    assert len(list(site.rglob("*.py"))) == len(list((ROOT / "openrlhf_actor").rglob("*.py")))

    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    printed = run(sys.executable, "-c", example + CHECKS, cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    assert str(site) in printed


def test_the_score_example_scores_real_text(monkeypatch, capsys):
    script = str(ROOT / "examples" / "score.py")
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    paris, lyon = (float(re.search(rf"' {city}' +(\S+)", printed)[1]) for city in ("Paris", "Lyon"))
    assert lyon < -3 < -0.5 < paris
