import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ..tiny import tiny_model

EXAMPLE = Path(__file__).parents[2] / "examples" / "ring_finetune.py"
TEXT = "The ring passes keys from rank to rank, and every rank scores its own tokens. " * 3


@pytest.mark.hub
@pytest.mark.slow
def test_the_example_trains_on_two_cpu_ranks(tmp_path):
    pytest.importorskip("deepspeed")
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny_model(vocab_size=len(tokenizer))
    for part in tokenizer, model:
        part.save_pretrained(tmp_path / "before")
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8-sig")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    options = ["text.txt", "--model=before", "--output=after", "--steps=5", "--learning-rate=0.01"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(
        [sys.executable, *command, EXAMPLE, *options], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]
    ids = torch.tensor([tokenizer.encode(TEXT)])
    assert losses[0] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-3)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "after")(ids, labels=ids).loss < losses[-1] < losses[0] - 1
