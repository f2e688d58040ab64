"""Patches each of OpenRLHF's modules as soon as it is imported, and imports none itself."""

import importlib
import sys
from collections.abc import Callable, Collection
from importlib.util import find_spec
from typing import Any


def import_hook(modules: Collection[str], **options: Any) -> Callable[[], None]:
    """Returns a function that has `patch.patch_module(name, **options)` run for each of `modules`, now or on import.

    It is also a Ray worker's set-up hook. Those run before Ray assigns a worker its GPUs, and in vLLM's workers too,
    so it must not load PyTorch or DeepSpeed. It is a closure so that it is pickled by value: importing this package
    would load PyTorch.
    """
    names = tuple(modules)

    def patch_openrlhf_on_import() -> None:
        def patch(name: str) -> None:
            importlib.import_module("openrlhf_actor.integrations.patch").patch_module(name, **options)

        class Finder:
            def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
                if name not in names or name in finding:
                    return None
                finding.add(name)
                try:
                    spec: Any = find_spec(name)
                finally:
                    finding.remove(name)  # an import that fails may be tried again
                load = spec.loader.exec_module

                def load_and_patch(module: Any) -> None:
                    load(module)
                    patch(name)

                spec.loader.exec_module = load_and_patch
                return spec

        finding: set[str] = set()
        imported = [name for name in names if name in sys.modules]
        if len(imported) < len(names):
            sys.meta_path.insert(0, Finder())
        for name in imported:
            patch(name)

    return patch_openrlhf_on_import
