"""A save replaces the earlier checkpoint whole or not at all, and touches nothing else."""

import errno
import itertools
import os
import signal
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import modeling_utils

from openrlhf_actor import Actor

from ..loading.helpers import saved, stock
from ..ranks import run_cases
from ..tiny import tiny_model

THEIRS = {"README.md": "notes", "tokenizer.json": "{}", "model-ema.safetensors": "theirs", "logs/run.txt": "1"}


def earlier_checkpoint(folder):
    """In shards and with another config than the next, so that no mixture of the two loads as either."""
    tiny_model(layers=1).save_pretrained(folder, max_shard_size="20KB")
    for name, text in THEIRS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def which(folder):
    """The number of layers of the whole checkpoint in `folder`."""
    model = stock(folder)
    layers = model.config.num_hidden_layers
    torch.testing.assert_close(model.state_dict(), tiny_model(layers=layers).state_dict(), atol=0, rtol=0)
    assert {name: (folder / name).read_text() for name in THEIRS} == THEIRS
    return layers


def assert_tidy(folder):
    names = {str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_symlink()}
    assert names == {*THEIRS, "logs", "config.json", "generation_config.json", "model.safetensors"}
    assert not any(path.is_symlink() for path in folder.iterdir())


@contextmanager
def at_step(step, action):
    """Calls `action` before the `step`th change to the file system. Step 0 is the middle of writing the weights."""
    count = itertools.count(1)

    def counted(function, *args, **kwargs):
        if next(count) == step:
            action()
        return function(*args, **kwargs)

    def half_written(tensors, filename, **kwargs):
        Path(filename).write_bytes(b"half")
        action()

    with ExitStack() as stack:
        for name in "replace", "symlink", "link", "unlink":
            stack.enter_context(mock.patch.object(os, name, partial(counted, getattr(os, name))))
        if step == 0:
            stack.enter_context(mock.patch.object(modeling_utils, "safe_save_file", half_written))
        yield


def check_killed_at_every_step(root):
    actor, found = Actor(tiny_model(layers=2)), []
    for step in itertools.count():
        folder = earlier_checkpoint(root / str(step))
        if (child := os.fork()) == 0:
            with suppress(BaseException), at_step(step, lambda: os.kill(os.getpid(), signal.SIGKILL)):
                actor.save_pretrained(folder)
                os._exit(0)
            os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, -signal.SIGKILL)
        found.append(which(folder))
        actor.save_pretrained(folder)
        assert which(folder) == 2
        assert_tidy(folder)
        if status == 0:
            break
    assert found == sorted(found)
    assert min(found.count(1), found.count(2)) > 5


def test_a_killed_save_leaves_one_whole_checkpoint(tmp_path):
    report = run_cases({"killed": partial(check_killed_at_every_step, tmp_path)}, 1)  # one thread, so it can fork
    assert report["killed"] is None, report["killed"]


@pytest.mark.parametrize("step", [0, 3, 12, 15])
def test_a_failed_save_leaves_the_folder_as_it_was(step, tmp_path):
    def contents():
        return {path: (path.is_symlink(), path.is_dir() or path.read_bytes()) for path in tmp_path.rglob("*")}

    earlier_checkpoint(tmp_path)
    before = contents()
    with pytest.raises(OSError, match="full"), at_step(step, mock.Mock(side_effect=OSError(errno.ENOSPC, "full"))):
        Actor(tiny_model()).save_pretrained(tmp_path)
    assert contents() == before


def test_a_file_system_without_links_gets_the_checkpoint_and_a_warning(tmp_path, monkeypatch):
    earlier_checkpoint(tmp_path)
    monkeypatch.setattr(os, "link", mock.Mock(side_effect=OSError(errno.EOPNOTSUPP, "no links")))
    with pytest.warns(UserWarning, match="one by one"):
        Actor(tiny_model()).save_pretrained(tmp_path)
    assert which(tmp_path) == 2
    assert_tidy(tmp_path)


def test_a_model_is_saved_over_the_folder_that_it_came_from(tmp_path, monkeypatch):
    monkeypatch.chdir(earlier_checkpoint(tmp_path))
    Actor(".", bf16=False).save_pretrained(".")
    assert which(tmp_path) == 1
    assert_tidy(tmp_path)


def test_an_adapter_and_a_model_never_replace_each_other(tmp_path):
    actor = Actor(saved(tmp_path / "base"), lora_rank=4)
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "README.md").write_text("notes")
    actor.save_pretrained(tmp_path / "adapter")
    assert (tmp_path / "adapter" / "README.md").read_text() == "notes"
    with pytest.raises(FileExistsError, match="holds a whole model"):
        actor.save_pretrained(tmp_path / "base")
    with pytest.raises(FileExistsError, match="holds an adapter"):
        actor.save_pretrained(tmp_path / "adapter", merge=True)
    with pytest.raises(NotADirectoryError, match="is a file"):
        actor.save_pretrained(tmp_path / "base" / "config.json")
