"""Carries the patch into Ray's worker processes."""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

_HOOK = "worker_process_setup_hook"


def follow_ray_init(trust_remote_code: bool) -> None:
    """OpenRLHF's script calls `ray.init` itself, so the set-up hook is added to that call's runtime environment."""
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
        given[_HOOK] = _setup_hook(trust_remote_code, given.get(_HOOK))
        given["env_vars"] = dict(given.get("env_vars") or {})  # Ray writes to it
        return plain(*args, runtime_env=given, **options)

    ray.init = init


def _setup_hook(trust_remote_code: bool, earlier: Callable[[], None] | str | None) -> Callable[[], None]:
    """A hook that imports nothing until the worker imports OpenRLHF's Actor.

    Hooks run before Ray assigns a worker its GPUs, and in vLLM's workers too, so this one must not load PyTorch or
    DeepSpeed. It is a closure so that it is pickled by value: importing this package would load PyTorch.
    """

    def patch_openrlhf_on_import() -> None:
        def replace_actor() -> None:
            importlib.import_module("openrlhf_actor.integrations.drop_in").replace_actor(trust_remote_code)

        class Finder:
            def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
                if name != "openrlhf.models.actor":
                    return None
                sys.meta_path.remove(self)
                try:
                    spec: Any = find_spec(name)
                finally:
                    sys.meta_path.insert(0, self)  # an import that fails may be tried again
                load = spec.loader.exec_module

                def load_and_patch(module: Any) -> None:
                    load(module)
                    replace_actor()

                spec.loader.exec_module = load_and_patch
                return spec

        if "openrlhf.models.actor" in sys.modules:
            replace_actor()
        else:
            sys.meta_path.insert(0, Finder())
        if isinstance(earlier, str):
            module, _, function = earlier.rpartition(".")
            getattr(importlib.import_module(module), function)()
        elif earlier is not None:
            earlier()

    return patch_openrlhf_on_import
