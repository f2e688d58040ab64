"""Carries the patch into Ray's worker processes."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

_HOOK = "worker_process_setup_hook"


def follow_ray_init(patch: Callable[[], None]) -> None:
    """OpenRLHF's script calls `ray.init` itself, so `patch` is added to that call as the workers' set-up hook."""
    try:
        ray: Any = importlib.import_module("ray")
    except ImportError:
        return  # SFT and DPO run without it
    if ray.is_initialized():
        raise RuntimeError(
            "Ray is already running, so its workers would keep OpenRLHF's own Actor; "
            "call patch_openrlhf() before ray.init()."
        )
    plain = ray.init

    @functools.wraps(plain)
    def init(*args: Any, runtime_env: Any = None, **options: Any) -> Any:
        given = dict(runtime_env or getattr(options.get("job_config"), "runtime_env", None) or {})
        given[_HOOK] = _setup_hook(patch, given.get(_HOOK))
        given["env_vars"] = dict(given.get("env_vars") or {})  # Ray writes to it
        return plain(*args, runtime_env=given, **options)

    ray.init = init


def _setup_hook(patch: Callable[[], None], earlier: Callable[[], None] | str | None) -> Callable[[], None]:
    """Runs `patch`, then the user's own hook. A closure is pickled by value, so the worker imports nothing for it."""

    def set_up_worker() -> None:
        patch()
        if isinstance(earlier, str):
            module, _, function = earlier.rpartition(".")
            getattr(importlib.import_module(module), function)()
        elif earlier is not None:
            earlier()

    return set_up_worker
