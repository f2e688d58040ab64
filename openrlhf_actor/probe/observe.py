"""The probe's runs, and its checks that a model is causal and can be packed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.sharding import is_tensor_parallel, needs_wrapper
from ..hf import structure
from ..hf.hooks import user_hooks
from ..hf.query_width import query_width
from ..hf.structure import configs, is_value_model, model_name, output_layer, text_config
from ..hf.unwrap import base_model, callable_alone, evaluating, outermost, path_to, unwrapped
from ..layers import attention
from ..layers.metadata import AttentionMetadata, CannotPack
from ..layers.moe import find_top_k
from ..layers.rope import Rope
from ..layout import Limits
from ..ops.attention import Options
from .capabilities import Capabilities, fingerprint
from .logits import after_the_head
from .mixers import unpacked_and_packed
from .placeholders import embedded_as

_TOKENS = 8


def probe(model: nn.Module, device: torch.device, packing: bool) -> Capabilities:
    """Runs the model a few times on 16 tokens. That is collective when its weights are sharded.

    Raises if it cannot be scored; `CannotPack` if it has this package's attention and does not suit it.
    """
    _check_device(model, device)
    bare, segmented = unwrapped(model), attention.is_installed(base_model(model))
    runner = callable_alone(model)
    inputs = structure.input_vocabulary(model)
    ids = probe_tokens(_TOKENS, inputs, device)
    ids[1, : _TOKENS // 2] = ids[0, : _TOKENS // 2]

    def run(input_ids: Tensor, **kwargs: Any) -> Any:
        return runner(input_ids=input_ids, use_cache=False, return_dict=True, **kwargs)

    with _undisturbed(model, device), _comparable(model) as states_of:
        # First, or the model's own code would have the kernels that it shares with this package tuned on a few tokens.
        mixer = attention.first_mixer(bare) if segmented else None
        mixed = None if mixer is None else unpacked_and_packed(run, mixer, configs(model), ids)
        output = run(ids, **({"output_router_logits": True} if structure.has_router(model) else {}))
        logits = output.get("logits")
        if logits is None or logits.shape[:-1] != ids.shape:
            raise ValueError(
                f"{model_name(model)} gives no row of logits for each token; pass a causal language model."
            )
        states, labels = states_of(output), None if is_value_model(model) else logits.shape[-1]
        vocabulary = getattr(text_config(base_model(model)), "vocab_size", 0)
        if labels is not None and labels < vocabulary and is_tensor_parallel(model):
            raise ValueError(
                f"Tensor parallelism leaves this rank {logits.shape[-1]} of {model_name(model)}'s {vocabulary} logits; "
                "untie its head from its embedding, or use ZeRO-3."
            )
        if logits.dtype == torch.float64:
            raise TypeError(f"{model_name(model)} computes in float64; cast it to float32, bfloat16 or float16.")
        tolerance = 0.1 if is_coarse(model, logits, device) else 2e-4
        if segmented:
            _check_packing(lambda ids, **kwargs: states_of(run(ids, **kwargs)), configs(model), ids, states, tolerance)
        if mixed is not None and _differ(*mixed, max(tolerance, 0.02)):  # the model's own kernels may use TF32
            raise CannotPack("its recurrent layers give other results when packed")
        if _differ(states[0, : _TOKENS // 2], states[1, : _TOKENS // 2], tolerance):
            results = "values of the tokens so far" if labels is None else "log-probabilities"
            raise ValueError(
                f"{model_name(model)} lets a token see later ones, so its outputs are not {results}; "
                "pass a causal model (for an encoder, set is_decoder=True in its config)."
            )
        aux_loss, layer = output.get("aux_loss"), output_layer(model)
        head_modules = [] if layer is None else path_to(bare, layer)[1:]
        # A user's wrapper may do anything to the logits, and a hook inside the model would be taken for its code.
        opaque = outermost(model) is not bare or user_hooks(head_modules[:-1])
        transform, hooks_on_logits = (None, set()) if opaque else after_the_head(run, bare, layer, ids)
        logits_differ = partial(_logits_differ, tolerance=tolerance)
        return Capabilities(
            model=bare,
            packing=packing,
            configs=configs(model),
            fingerprint=fingerprint(model, configs(model)),
            rope=Rope.of(model),
            limits=Limits(inputs, labels, structure.position_limit(model)),
            query_width=query_width(model),
            dropout_settings=structure.dropout_settings(bare),
            logit_transform=transform,
            head_modules=head_modules,
            hooks_on_logits=hooks_on_logits,
            embedded_as={} if labels is None else embedded_as(run, model, ids, inputs, logits_differ),
            has_aux_loss=isinstance(aux_loss, Tensor),
            aux_top_k=find_top_k(output.get("router_logits"), aux_loss) if isinstance(aux_loss, Tensor) else None,
        )


def probe_tokens(length: int, vocabulary: int | None, device: torch.device) -> Tensor:
    """Two rows of varied ids, the same on every rank."""
    return (torch.arange(2 * length, device=device).view(2, length) * 7 + 11) % (vocabulary or 2)


def is_coarse(model: nn.Module, logits: Tensor, device: torch.device) -> bool:
    """Whether anything on the way to `logits` rounds to fewer than 32 bits."""
    return torch.is_autocast_enabled(device.type) or any(t.element_size() < 4 for t in (logits, *model.parameters()))


def _check_device(model: nn.Module, device: torch.device) -> None:
    """Raises if the batch is on another device than the model."""
    # Sharded and offloaded weights rest on another device than the one they compute on.
    homes = {p.device for p in model.parameters()}
    managed = needs_wrapper(model) or any(hasattr(p, "device_mesh") for p in model.parameters())
    if len(homes) == 1 and device not in homes and not managed and not hasattr(base_model(model), "_hf_hook"):
        raise ValueError(f"sequences is on {device} but the model is on {homes.pop()}; move them to one device.")


@contextmanager
def _undisturbed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Runs a block eagerly, in evaluation mode and without gradients, then restores the modes and the random state."""
    with (
        evaluating(model),
        torch.no_grad(),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        torch.compiler.set_stance("force_eager"),
    ):
        yield


@contextmanager
def _comparable(model: nn.Module) -> Iterator[Callable[[Any], Tensor]]:
    """Yields a function from the latest run's output to what the checks compare, in fp32, (B, T, width).

    That is the log-probabilities or, since a softmax makes the same of every single value, a value head's input.
    """
    if not is_value_model(model):
        yield lambda output: _log_probs(output["logits"])
        return
    head: Any = output_layer(model)
    inputs: list[Tensor] = []
    with head.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
        yield lambda output: inputs[-1].float()


def _log_probs(logits: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).clamp(min=-1e4)


def _logits_differ(a: Tensor, b: Tensor, tolerance: float) -> bool:
    return _differ(_log_probs(a), _log_probs(b), tolerance)


def _differ(a: Tensor, b: Tensor, tolerance: float) -> bool:
    """Whether two (T, width) states disagree. Rounding flips a few tokens; a fault shows in most."""
    return bool((a - b).norm(dim=-1).quantile(0.6) > tolerance * (a - a.mean(0)).norm(dim=-1).median() + 1e-5)


class _Tokenwise(AttentionMetadata):
    """Stands in for attention and the mixers with functions of one token, so that any mixing left is the model's."""

    def __init__(self, positions: Tensor) -> None:
        self.tokens, self.calls = len(positions), 0
        self.row_places = torch.arange(len(positions), device=positions.device)
        self.shifts = positions - self.row_places

    def prepare_tree(self) -> None:
        pass

    def prepare_shifts(self) -> None:
        pass

    def prepare_rows(self) -> None:
        pass

    def to_rows(self, by_token: Tensor) -> Tensor:
        return by_token[:, None]

    def in_chunks(self, size: int) -> AttentionMetadata:
        return self

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool) -> Tensor:
        self.calls += 1
        return (x * weight.sum(1)).to(x.dtype).contiguous()

    def recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
        matches = (q + k).float().sum(-1).repeat_interleave(v.shape[1] // q.shape[1], 1) * q.shape[2] ** -0.5
        phase = matches + (1e-6 - g).log() + (0 if beta is None else beta)  # a slow decay counts as a fast one does
        # Not one factor for a whole head, which the norm that follows would undo.
        return (v * (1 + (phase[..., None] + torch.arange(v.shape[2], device=v.device)).sin() / 2)).to(v.dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None = None) -> Tensor:
        if not len(q) == len(k) == self.tokens:
            raise CannotPack("its attention does not have one query and one key for each token")
        self.calls += 1
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        return v * (1 + torch.tanh((q + k).float().sum(-1, keepdim=True) * options.scale) / 2).to(v.dtype)


def _check_packing(run: Callable[..., Any], configs: list[Any], ids: Tensor, states: Tensor, tolerance: float) -> None:
    """Raises unless the model, apart from attention and mixers, treats each token by its id and position alone."""
    positions = torch.arange(_TOKENS, device=ids.device)
    there_and_back = torch.cat([positions, positions.flip(0)])[None]
    tokenwise = _Tokenwise(there_and_back[0])
    try:
        counted = run(ids, position_ids=positions.expand_as(ids).contiguous())
        with attention.packed_masks(configs, tokenwise):
            mask = torch.ones_like(there_and_back)
            packed = run(ids[0, there_and_back], position_ids=there_and_back, attention_mask=mask)[0]
    except (AttributeError, IndexError, TypeError) as error:
        raise CannotPack(f"it fails on position ids or on a packed mask ({error})") from error
    if not tokenwise.calls:
        raise CannotPack("it never calls transformers' attention interface")
    if _differ(states[0], counted[0], tolerance):
        raise CannotPack("its position ids do not count from 0")
    if _differ(packed[:_TOKENS], packed[_TOKENS:].flip(0), tolerance):
        raise CannotPack("it mixes tokens outside attention, or ignores position ids")
