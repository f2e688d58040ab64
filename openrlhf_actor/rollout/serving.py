"""Serves one call with the engine, if it can: gathers the weights, plans the memory, and runs the waves."""

import warnings
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .. import logs
from ..distributed.errors import share, together
from ..distributed.sharding import Sharding
from ..hf.hooks import user_keys
from ..hf.structure import decoder_layers, expert_blocks, text_config
from ..hf.unwrap import base_model, evaluating, outermost
from ..layers import attention, lm_head
from ..layers.attention import mixers
from ..layers.switches import all_modules, switched
from ..layout import Batch
from ..ops.attention import IMPLEMENTATIONS
from ..probe import Capabilities
from . import compiled, indexed, waves, whole
from .cache_check import check_engine
from .engine import Engine, Findings
from .images import ImageEngine, PromptImages
from .merged import Merge
from .request import Request
from .routes import Routes
from .sampling import Draws
from .stopping import Stops

_ACTIVATIONS = 48  # that are alive at once in a layer, for each token, in units of the hidden size
_ENCODER_ACTIVATIONS = 16  # likewise in a visual encoder
_LOGIT_COPIES = 8  # in fp32: four in a plain step, and as many in the graphs' own memory


class Settings(NamedTuple):
    """The Actor's options that bear on sampling."""

    packing: bool
    attn_implementation: str | None
    compile_layers: bool | None


class Call(NamedTuple):
    """A checked request, and where its results go."""

    model: nn.Module  # in the trainer's wrappers
    capabilities: Capabilities
    sharding: Sharding
    device: torch.device
    request: Request
    prompts: Batch
    draws: Draws
    stops: Stops
    routes: Routes | None
    images: PromptImages | None


def serve(call: Call, settings: Settings, findings: Findings) -> str | None:
    """Samples every response, or else returns why not. Ranks that share the weights all do the one or the other."""
    model, sharding, device = call.model, call.sharding, call.device
    with together(sharding.group, "generate", device):
        reason = findings.cannot_serve or _why_cannot_serve(call)
    if reason := _on_any_rank(call, reason):
        return reason

    implementation = settings.attn_implementation if settings.attn_implementation in IMPLEMENTATIONS else None
    engine = Engine(call.capabilities, device, findings, implementation)
    lm_head.install(call.capabilities.model)  # before its hook would go into a table that is only lent
    with evaluating(model), whole.standing_alone(model, sharding), torch.cuda.device_of(call.draws.tokens):
        with together(sharding.group, "generate", device):
            if not findings.slot_bytes:
                check_engine(engine)
            reason = findings.cannot_serve
            if not reason:
                costs, budget = _costs(call, findings), waves.free_bytes(device)
                if problem := costs.why_too_large(int(call.prompts.lengths.max()), budget):
                    if not whole.is_sharded(sharding):
                        raise ValueError(problem)
                    reason = "its gathered weights leave no room for the cache"
        if reason := _on_any_rank(call, reason):
            return reason
        with together(sharding.group, "generate", device):  # each rank at its own pace
            if call.images is not None:
                engine = ImageEngine(call.capabilities, device, findings, implementation, images=call.images)
            _run(call, engine, costs, budget, settings.compile_layers)
    return None


def _on_any_rank(call: Call, reason: str | None) -> str | None:
    anywhere = any(has for [has] in share(call.sharding.group, "generate", call.device, [reason is not None]))
    return reason or ("another rank cannot use it" if anywhere else None)


def _why_cannot_serve(call: Call) -> str | None:
    """What rules the engine out before it is tried."""
    model, capabilities, sharding = call.model, call.capabilities, call.sharding
    base, modules = base_model(model), all_modules(model)
    if others := sorted(attention.special_layers(base) - mixers.LAYER_TYPES - {"indexed_attention"}):
        return f"it has layers of type {others}"
    if reason := attention.why_cannot_pack(base):
        return reason
    everywhere: Any = nn.modules.module
    tables = [everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks]
    tables += [table for module in modules for table in (module._forward_hooks, module._forward_pre_hooks)]
    if any(map(user_keys, filter(None, tables))):
        return "a hook on one of its modules expects a call for each token, with a row for each response"
    if capabilities.logit_transform is None or outermost(model) is not capabilities.model:
        return "the model, or a wrapper around it, does more to its output layer's result than scale and cap it"
    if not whole.is_sharded(sharding):
        homes = {
            parameter.device for module in modules for parameter in module._parameters.values() if parameter is not None
        }
        return None if homes == {call.draws.tokens.device} else "its weights are not all on the prompts' device"
    if whole.gathered_bytes(model, sharding) > waves.free_bytes(call.device):
        return "its gathered weights would not fit in memory"
    return whole.why_cannot_gather(sharding)


def _costs(call: Call, findings: Findings) -> waves.Costs:
    base, request = base_model(call.capabilities.model), call.request
    table = next(base.get_input_embeddings().parameters())
    row = _LOGIT_COPIES * 4 * (call.capabilities.limits.labels or len(table)) + findings.state_bytes
    token = _ACTIVATIONS * _hidden_size(call) * table.element_size()
    if call.images is not None:
        token = max(token, _ENCODER_ACTIVATIONS * call.images.encoder_width * table.element_size())
    new_tokens = int(request.max_new_tokens)
    for_a_token, for_a_row = indexed.scratch_bytes(base, int(call.prompts.lengths.max()), new_tokens)
    return waves.Costs(findings.slot_bytes, token + for_a_token, row + for_a_row, new_tokens)


def _run(call: Call, engine: Engine, costs: waves.Costs, budget: int, compiles: bool | None) -> None:
    lengths, n, layers = call.prompts.lengths, int(call.request.n), decoder_layers(call.capabilities.model)
    logs.report("Sampling: this package's engine.")
    if whole.is_sharded(call.sharding):
        logs.report("Decoding: on weights that are gathered once for the call.")
    with ExitStack() as stack:
        merge = Merge(layers)
        # Copies must not cost a wave, nor take most of what is free.
        merges = merge.bytes <= max(0, min(budget // 2, budget - costs.of(lengths, n)))
        if merges:
            stack.enter_context(switched(merge.switches(call.device)))
            budget -= merge.bytes
        if merge.bytes:
            logs.report(
                "Decoding: on merged 16-bit or 32-bit copies of the LoRA and 4-bit layers."
                if merges
                else "Decoding: through the LoRA and 4-bit layers. Not on merged copies: memory is short."
            )
        engine.is_merged, engine.routes = merges, call.routes
        _choose_layers(call, engine, layers, compiles)
        stack.enter_context(engine.attending())
        call.capabilities.rope.start_call(int(lengths.min()), int(lengths.max()))
        plan, most_tokens = costs.plan(lengths, n, budget)
        if len(plan) > 1:
            logs.report("Decoding: in several waves, since not all rows fit at once.")
        prompts = np.split(call.prompts.tokens, call.prompts.bounds[1:-1])
        for wave in plan:
            engine.run(prompts, n, wave, most_tokens, call.draws, call.stops)


def _choose_layers(call: Call, engine: Engine, layers: list[nn.Module], compiles: bool | None) -> None:
    reason = "compile_layers=False" if compiles is False else None
    if compiles is None:
        reason = compiled.why_not_worthwhile(_hidden_size(call), call.device, call.request.max_new_tokens)
    # As in training, experts are not promised to compile.
    engine.must_compile = bool(compiles) and not expert_blocks(call.capabilities.model)
    if not engine.must_compile:
        reason = reason or engine.findings.cannot_compile
    reason = reason or compiled.why_cannot_compile(layers)
    reason = reason or (None if call.routes is None else "hooks record their routes")
    if compiles and reason:
        warnings.warn(f"compile_layers=True, but generate runs the layers uncompiled: {reason}.", stacklevel=6)
    logs.report(f"Decoding: plain layers. Not compiled: {reason}." if reason else "Decoding: compiled layers.")
    engine.compiled_layers = [] if reason else compiled.switches(layers)


def _hidden_size(call: Call) -> int:
    base = base_model(call.capabilities.model)
    return getattr(text_config(base), "hidden_size", None) or next(base.get_input_embeddings().parameters()).shape[-1]
