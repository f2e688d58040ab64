"""Runs test cases on real processes over gloo. Start-up is slow, so one set of processes runs many cases."""

import datetime
import faulthandler
import os
import pickle
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def selected(cases, request):
    """Those that the module's tests take as `case`, so that -k runs only what it selects."""
    names = [item.callspec.params["case"] for item in request.session.items if item.path == request.path]
    return {name: cases[name] for name in names}


def run_in_folders(cases, ranks, tmp_path_factory, **environment):
    """As `run_cases`, and each case gets a folder of its own."""
    with mock.patch.dict(os.environ, environment):
        return run_cases({name: partial(case, tmp_path_factory.mktemp("case")) for name, case in cases.items()}, ranks)


def run_cases(cases, ranks):
    """Calls each of `cases`, a dict of picklable functions, on every rank. Returns {name: traceback or None}."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_serve, (cases, ranks, folder), nprocs=ranks)
        reports = [pickle.loads(Path(folder, f"{rank}.pickle").read_bytes()) for rank in range(ranks)]
    return {name: "\n".join(report[name] for report in reports if report[name]) or None for name in cases}


def _serve(rank, cases, ranks, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")  # one card
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=120)  # a hang becomes a failure
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks, timeout=patience)
    report = dict.fromkeys(cases)
    for name, case in cases.items():
        start = time.monotonic()
        faulthandler.dump_traceback_later(40, repeat=True)  # shows where a case hangs
        try:
            torch.manual_seed(0)
            case()
        except BaseException:  # pytest's failures are not Exceptions
            report[name] = f"rank {rank}: {traceback.format_exc()}"
        print(f"{name}, rank {rank}, {time.monotonic() - start:.1f} s: {report[name] or 'passed'}", flush=True)
    faulthandler.cancel_dump_traceback_later()
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(report))
    dist.destroy_process_group()
