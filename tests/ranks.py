"""Runs test cases on real processes. Start-up is slow, so one set of processes runs many cases."""

import datetime
import faulthandler
import gc
import os
import pickle
import tempfile
import threading
import time
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
_OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}
_SLOW_TO_IMPORT = ["openrlhf_actor", "peft", "pytest", "torch._dynamo", "transformers.modeling_utils"]
_PATIENCE = 120  # seconds, after which a hang in a collective becomes a failure


def selected(cases, request):
    """Those that the tests of the requesting fixture take as `case`, so that -k runs only what it selects."""
    tests = [item for item in request.session.items if item.path == request.path]
    names = [item.callspec.params["case"] for item in tests if request.fixturename in item.fixturenames]
    return {name: cases[name] for name in names}


def run_in_folders(cases, ranks, tmp_path_factory, backend="gloo", **environment):
    """As `run_cases`, and each case gets a folder of its own."""
    cases = {name: partial(case, tmp_path_factory.mktemp("case")) for name, case in cases.items()}
    return run_cases(cases, ranks, backend, **environment)


def run_cases(cases, ranks, backend="gloo", **environment):
    """Calls each of `cases`, a dict of picklable functions, on every rank. Returns {name: traceback or None}.

    With `backend="nccl"` the ranks share the first GPU. That group has no gloo beside it, so a collective on a CPU
    tensor fails, as it does on a cluster.
    """
    # Forks inherit the environment that their server started with, so only one environment can use it.
    start_method = "forkserver" if environment == ON_THE_CPU else "spawn"
    with mock.patch.dict(os.environ, environment), tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.set_forkserver_preload(_SLOW_TO_IMPORT)
        torch.multiprocessing.start_processes(_serve, (cases, ranks, backend, folder), ranks, start_method=start_method)
        reports = [pickle.loads(Path(folder, f"{rank}.pickle").read_bytes()) for rank in range(ranks)]
    return {name: "\n".join(report[name] for report in reports if report[name]) or None for name in cases}


def _join(rank, ranks, backend, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")  # one card
    if backend == "nccl":
        # NCCL refuses two ranks of one host on one card, so each rank claims a host of its own.
        os.environ.update(_OVER_LOOPBACK, NCCL_HOSTID=f"rank-{rank}")
        torch.cuda.set_device(0)
        torch.backends.cudnn.allow_tf32 = False  # so that fp32 convolutions match an oracle on the CPU
    patience = datetime.timedelta(seconds=_PATIENCE)
    store = f"file://{folder}/store"
    dist.init_process_group(backend, init_method=store, rank=rank, world_size=ranks, timeout=patience)
    if backend == "nccl":
        # Connects now, so that a bad set-up fails once, and so that `barrier` need not guess a card from the rank.
        dist.all_reduce(torch.zeros(1, device="cuda"))
        torch.cuda.synchronize()


def _serve(rank, cases, ranks, backend, folder):
    torch.set_num_threads(1)
    _join(rank, ranks, backend, folder)
    report = dict.fromkeys(cases)
    for name, case in cases.items():
        gc.collect()
        gc.freeze()  # DeepSpeed collects garbage many times for each engine, which would scan every imported module
        start = time.monotonic()
        # Shows where a case hangs. `dump_traceback_later` would read a busy thread's frames without the GIL.
        watchdog = threading.Timer(_PATIENCE - 10, faulthandler.dump_traceback)
        watchdog.start()
        try:
            torch.manual_seed(0)
            case()
        except BaseException:  # pytest's failures are not Exceptions
            report[name] = f"rank {rank}: {traceback.format_exc()}"
        watchdog.cancel()
        print(f"{name}, rank {rank}, {time.monotonic() - start:.1f} s: {report[name] or 'passed'}", flush=True)
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(report))
    dist.destroy_process_group()
