"""From prompts to a rollout: by the engine where it can serve the model, and otherwise by transformers' loop."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .. import logs
from ..distributed.errors import together
from ..layers.routers import Routers
from ..prepare import Preparation, compute_device
from ..probe import Capabilities
from . import hf_generate
from .cache_check import check_can_generate, ignores_padding
from .engine import Findings
from .images import PromptImages
from .lockstep import stepping
from .request import Request, left_padded
from .result import Rollout, assemble
from .routes import Routes
from .sampling import Draws
from .serving import Call, Settings, serve
from .stopping import Stops
from .waves import check_results_fit


@dataclass
class Sampler:
    """Samples from an Actor's model, and remembers what the checks found out about it."""

    preparation: Preparation
    checked: Capabilities | None = None  # with `precision`, the model that the rest is about
    precision: tuple[torch.dtype, bool] | None = None
    findings: Findings = field(default_factory=Findings)
    ignores_padding: bool | None = None  # in transformers' loop

    def generate(
        self,
        model: nn.Module,
        input_ids: Tensor,
        attention_mask: Tensor | None,
        request: Request,
        settings: Settings,
        mm_inputs: dict[str, Any],
    ) -> Rollout:
        with _leaving_no_trace(), self.preparation.calling(model) as sharding, ExitStack() as stack:
            device = compute_device(model, sharding, input_ids)
            capabilities = self.preparation.capabilities(model, sharding, device, settings.packing)
            precision = next(model.parameters()).dtype, torch.is_autocast_enabled(device.type)
            if self.checked is not capabilities or self.precision != precision:
                self.checked, self.precision = capabilities, precision
                self.findings, self.ignores_padding = Findings(), None
            with together(sharding.group, "generate", device):
                request.check(capabilities)
                eos, pad = request.special_tokens(capabilities)
                prompts, n = request.prompts(input_ids, attention_mask, capabilities), int(request.n)
                check_can_generate(capabilities)
                images = PromptImages.read(capabilities, mm_inputs, prompts)
                check_results_fit(request, len(prompts.lengths) * n, device)
                draws = Draws(request, len(prompts.lengths) * n, device)
                routes = None
                if request.return_routed_experts:
                    routers, (rows, limit) = Routers.of(capabilities.model, "return_routed_experts"), draws.tokens.shape
                    routes = Routes(routers, rows, prompts.shape[1], limit, device)
                bar = tqdm(desc="Sampling", total=draws.tokens.numel(), unit="token", disable=not request.progress)
                last_tokens = np.repeat(prompts.tokens[prompts.bounds[1:] - 1], n)
                stops = Stops(request, eos, last_tokens, stack.enter_context(bar))

            call = Call(model, capabilities, sharding, device, request, prompts, draws, stops, routes, images)
            if reason := serve(call, settings, self.findings):
                logs.report(f"Sampling: transformers' loop. Not this package's faster engine: {reason}.")
                self._loop(call)
            with together(sharding.group, "generate", device):
                ids, mask = left_padded(prompts, n, input_ids.device)
                rollout = assemble(ids, mask, draws, stops.lengths, pad, trim=not request.pad_to_max)
                if routes is not None:
                    rollout.routed_experts = routes.result(rollout.attention_mask, stops.lengths)
                return rollout

    def _loop(self, call: Call) -> None:
        capabilities, n = call.capabilities, int(call.request.n)
        with stepping(call.model, capabilities, call.sharding.group, call.device) as step:
            if self.ignores_padding is None:
                self.ignores_padding = ignores_padding(capabilities, step, call.device)
            ids, mask = left_padded(call.prompts, n, call.device)
            groups = np.repeat(call.prompts.lengths * (not self.ignores_padding), n)
            waves = [np.flatnonzero(groups == group) for group in np.unique(groups)]
            while waves:
                rows = waves.pop()
                longest = int(call.prompts.lengths[rows // n].max())
                run = step if call.routes is None else call.routes.around(step, rows, longest)
                run = run if call.images is None else call.images.into(run, rows, n)
                try:
                    hf_generate.respond(capabilities, run, ids[rows], mask[rows], rows, call.draws, call.stops)
                except torch.OutOfMemoryError:
                    # Only transformers knows the size of this cache. Other ranks would be left inside a forward.
                    if len(rows) == 1 or call.sharding.device is not None:
                        raise
                    waves += np.array_split(rows, 2)
                    call.stops.restart(rows)


@contextmanager
def _leaving_no_trace() -> Iterator[None]:
    """A block without gradients, whatever modes the caller is in.

    In inference mode ZeRO-3 and FSDP would be left with buffers that training cannot use. Autocast keeps its casts of
    the weights until its outermost block ends: they may be older than an optimizer step, or be of this call's copies.
    """
    torch.clear_autocast_cache()
    try:
        with torch.inference_mode(False), torch.no_grad():
            yield
    finally:
        torch.clear_autocast_cache()
