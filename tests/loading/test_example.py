"""examples/qlora_finetune.py."""

import json
import re
import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from openrlhf_actor import Actor

SCRIPT = str(Path(__file__).parents[2] / "examples" / "qlora_finetune.py")
CHAT = [{"role": "user", "content": "24 °C\u2028please"}, {"role": "assistant", "content": "SET"}]
PAIR = json.dumps({"prompt": CHAT[0]["content"], "response": "SET", "id": 1}, ensure_ascii=False)
read_chats = runpy.run_path(SCRIPT)["read_chats"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_are_read_as_people_save_them(encoding, newline, tmp_path):
    lines = [PAIR, "", "  ", json.dumps({"messages": CHAT}) + " "]
    (tmp_path / "data.jsonl").write_bytes(newline.join(lines).encode(encoding))
    assert read_chats(tmp_path / "data.jsonl") == {1: CHAT, 4: CHAT}


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (b'{"prompt": "a", "response": "b"},', "one JSON object on each line"),
        (b'{"question": "a"}', "found the keys"),
        (b'["a", "b"]', "found a list"),
        (b'{"prompt": "a", "response": null}', "strings"),
        (b'{"prompt": "a", "response": " "}', "no answer"),
        (b'{"prompt": "", "response": "b"}', "prompt is empty"),
        (b'{"messages": [{"role": "usr", "content": "a"}, {"role": "assistant", "content": "b"}]}', "'usr'.*user"),
        (b'{"messages": "a"}', "must be a list"),
        (b'{"prompt": "24 \xb0C", "response": "b"}', "save the file as UTF-8"),
    ],
)
def test_a_bad_line_is_named(line, problem, tmp_path):
    (tmp_path / "data.jsonl").write_bytes(PAIR.encode() + b"\r\n\r\n" + line)
    with pytest.raises(ValueError, match=f"data.jsonl, line 3: .*{problem}"):
        read_chats(tmp_path / "data.jsonl")


@pytest.mark.hub
@pytest.mark.slow
def test_it_lowers_the_held_out_loss_of_smollm2(tmp_path, monkeypatch, capsys, request):
    pytest.importorskip("bitsandbytes")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, threads that wait for each other make this ten times slower
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--output", str(tmp_path), "--steps", "4", "--batch-size", "2"])
    runpy.run_path(SCRIPT, run_name="__main__")
    before, after = map(float, re.search(r"held-out loss: (\S+) -> (\S+)", capsys.readouterr().out).groups())
    assert after < 0.75 * before
    assert all(p.any() for name, p in Actor(tmp_path).named_parameters() if "lora_B" in name)
