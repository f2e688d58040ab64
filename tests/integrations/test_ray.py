"""The launcher, and the patch's way into the workers of a real Ray on this machine."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from openrlhf_actor.integrations import patch_openrlhf

ROOT = Path(__file__).parents[2]
START = """
import runpy, sys
import openrlhf_actor.integrations
assert not {"openrlhf", "ray"} & set(sys.modules)
from tests.integrations import stand_ins
stand_ins.install()
runpy.run_module("openrlhf_actor.integrations", run_name="__main__")
"""
LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: take 127.0.0.1, and do not look for a route outside
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
}


@pytest.mark.slow
def test_openrlhfs_ray_worker_builds_our_models_and_other_workers_load_nothing(tmp_path):
    pytest.importorskip("deepspeed")
    arguments = ["--trust-remote-code", "--value-models", "tests.integrations.ray_driver", str(tmp_path)]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # it holds sockets, whose paths are limited
        environment = {**inherited, **LOCAL, "PYTHONPATH": path, "RAY_TMPDIR": short}
        run = subprocess.run(
            [sys.executable, "-c", START, *arguments], env=environment, capture_output=True, text=True, timeout=600
        )
    assert run.returncode == 0 and "the worker matches" in run.stdout, run.stdout + run.stderr


def test_a_missing_openrlhf_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openrlhf.models.actor", None)
    with pytest.raises(ImportError, match="pip install openrlhf"):
        patch_openrlhf()
