import pytest
import torch

from openrlhf_actor.ops.logprobs.backend import backend_for


@pytest.fixture(autouse=True)
def poisoned_scratch(monkeypatch):
    """Uninitialised buffers hold NaN, so that reading one shows."""
    new_empty = torch.Tensor.new_empty

    def poisoned(self, *args, **kwargs):
        out = new_empty(self, *args, **kwargs)
        return out.fill_(torch.nan) if type(out) is torch.Tensor and out.is_floating_point() else out

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


@pytest.fixture
def small_chunks(monkeypatch, device):
    """Several blocks and chunks at sizes that the interpreter can afford."""
    backend = backend_for(torch.empty(0, device=device))
    monkeypatch.setattr(backend, "BLOCK_ROWS", 256)
    monkeypatch.setattr(backend, "CHUNK_COLUMNS", 256)
    monkeypatch.setattr(backend, "EXP_SCRATCH_BYTES", 700_000)
