"""Replaces a checkpoint's files atomically, in a folder that may hold other files too.

Several files cannot be renamed at once, but one symlink can. So each name in the folder first becomes a symlink to
`.actor-saving/current/NAME`, where `current` is a symlink to a copy of the old files. One rename points `current` at
the new files, and then each symlink is replaced by its file. At every moment the folder holds one whole checkpoint.
"""

import errno
import json
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
    WEIGHTS_INDEX_NAME,
    WEIGHTS_NAME,
)

_WORK = ".actor-saving"
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EXDEV)


def check_kind(folder: Path, adapter: bool) -> None:
    """Raises if `folder` is a file or holds the other kind of checkpoint; `adapter` is the kind being saved."""
    # transformers would apply the adapter to the model beside it, and a save must not delete either.
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"folder={str(folder)!r} is a file; pass a folder.")
    models = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME
    if any((folder / name).exists() for name in (models if adapter else [ADAPTER_CONFIG_NAME])):
        held, new = ("a whole model", "an adapter") if adapter else ("an adapter", "a whole model")
        raise FileExistsError(f"folder={str(folder)!r} holds {held}; save {new} to another folder.")


@contextmanager
def replacing(folder: Path, obsolete: Iterable[str] = ()) -> Iterator[Path]:
    """Yields an empty folder to write to. If the block succeeds, its files replace those in `folder` atomically.

    The earlier checkpoint's weight files, and the files that `obsolete` names, are removed in the same step.
    """
    folder.mkdir(parents=True, exist_ok=True)
    folder = folder.resolve()
    work = folder / _WORK
    _settle(folder)  # after a save that was killed
    try:
        (work / "new").mkdir(parents=True)
        yield work / "new"
        _switch(folder, [name for name in obsolete if (folder / name).exists()])
    finally:
        _settle(folder)


def _switch(folder: Path, obsolete: list[str]) -> None:
    """Points the checkpoint's names in `folder` at the new files; one by one if the file system has no links."""
    work = folder / _WORK
    fresh = _files(work / "new")
    for name in fresh:
        _flush(work / "new" / name)
    names = sorted({*fresh, *obsolete, *old_weights(folder)})
    (work / "names.partial").write_text(json.dumps(names), encoding="utf-8")
    os.replace(work / "names.partial", work / "names.json")
    try:
        for name in names:
            _keep(folder / name, work / "old" / name)
        _link(work, work / "current", work / "old")
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        warnings.warn(f"{folder} cannot hold links, so its files are replaced one by one.", stacklevel=2)
        for name in names:
            _move(work / "new" / name, folder / name)
        return
    for name in names:
        _link(work, folder / name, work / "current" / name)
    _link(work, work / "current", work / "new")  # the one step
    _flush(work)


def _settle(folder: Path) -> None:
    """Replaces each symlink that `_switch` made with the file that it points to, and deletes the work folder."""
    work = folder / _WORK
    if (work / "names.json").exists():
        for name in json.loads((work / "names.json").read_text(encoding="utf-8")):
            path, target = folder / name, work / "current" / name
            if path.is_symlink() and os.readlink(path) == os.path.relpath(target, path.parent):
                _move(target, path)
            if path.parent != folder and path.parent.is_dir() and not any(path.parent.iterdir()):
                with suppress(NotADirectoryError):  # a user's link to a folder
                    path.parent.rmdir()
        _flush(folder)
    if work.exists():
        shutil.rmtree(work)


def old_weights(folder: Path) -> list[str]:
    """Lists the earlier checkpoint's weight files, which may have other names than the new ones."""
    names = [name for name in (SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME) if (folder / name).exists()]
    if SAFE_WEIGHTS_INDEX_NAME in names:
        try:
            shards = set(json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"].values())
        except (ValueError, KeyError):  # a broken index must not cost the new checkpoint
            shards = set()
        names += [path.name for path in folder.glob("*.safetensors") if path.name in shards]
    return names


def _files(folder: Path) -> list[str]:
    """Lists the files under `folder`, as paths relative to it."""
    return [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]


def _keep(path: Path, copy: Path) -> None:
    """Makes `copy` a link to the contents of `path`, if that exists."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():
        os.symlink(path.resolve(), copy)
    elif path.is_dir():
        raise IsADirectoryError(f"{path} is a folder where the checkpoint needs a file; move it.")
    elif path.exists():
        os.link(path, copy)


def _link(work: Path, path: Path, target: Path) -> None:
    """Replaces `path` atomically with a relative symlink to `target`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    os.symlink(os.path.relpath(target, path.parent), work / "link")
    os.replace(work / "link", path)


def _move(source: Path, path: Path) -> None:
    """Moves `source` to `path`, or deletes `path` if `source` does not exist."""
    if os.path.lexists(source):
        path.parent.mkdir(parents=True, exist_ok=True)
        os.replace(source, path)
    else:
        path.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    """Flushes a file or folder to disk, where the file system supports that."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):  # some file systems have no fsync
            raise
    finally:
        os.close(descriptor)
