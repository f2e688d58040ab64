"""What the tests of loading, saving and sharding have in common."""

import copy

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import AutoModelForCausalLM

from ..oracle import one_at_a_time, ragged_batch, scores
from ..tiny import tiny_model


def saved(folder, family="llama", **overrides):
    """Writes a tiny model to `folder`, and returns the folder."""
    tiny_model(family, **overrides).save_pretrained(folder)
    return folder


def stock(folder, adapter=None, dtype=torch.float32):
    """What plain transformers, and plain peft, make of these folders."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    return model if adapter is None else PeftModel.from_pretrained(model, adapter, is_trainable=True).eval()


def stir_adapter(model, size=0.1):
    """A new adapter changes nothing; this one does. The same model gets the same values."""
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name or "modules_to_save" in name:
                parameter.copy_(torch.randn(parameter.shape, generator=generator) * size)
    return model


def with_same_adapter(model, actor):
    """`model` under plain peft, with the Actor's adapter."""
    twin = PeftModel(model, copy.deepcopy(actor.model.peft_config["default"]))
    assert any(isinstance(module, BaseTunerLayer) for module in twin.modules())
    twin.load_state_dict({k: v for k, v in actor.model.state_dict().items() if "lora_" in k}, strict=False)
    return twin.eval()


def assert_same_scores(actor, model):
    sequences, mask = ragged_batch(next(model.parameters()).device)
    with torch.no_grad():
        got, want = scores(actor, sequences, mask), one_at_a_time(model, sequences, mask, actor.temperature)
    torch.testing.assert_close(got.double(), want, atol=1e-4, rtol=0)
