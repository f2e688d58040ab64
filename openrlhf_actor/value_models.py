"""The public `Critic` and `RewardModel`."""

import os
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from . import scoring, weights
from .checks import check_flag
from .facade import Facade
from .hf.unwrap import base_model, unwrapped
from .loading import HeadOptions, LoadOptions
from .scoring.outputs import ActorOutput


class _ValueModel(Facade):
    """A language model's backbone with a head that gives one value for each token."""

    def __init__(
        self,
        pretrain_or_model: str | os.PathLike[str] | nn.Module,
        *,
        normalize_reward: bool = False,
        init_value_head: bool = False,
        value_head_prefix: str = "score",
        share_prefixes: bool | None = None,
        **options: Any,
    ) -> None:
        known = {field.name for field in fields(LoadOptions)} - {"value_head"}
        if unknown := sorted(options.keys() - known):
            raise TypeError(
                f"{type(self).__name__}() got unexpected keywords {unknown}; pass those for from_pretrained in "
                f"model_kwargs. The loading options are {sorted(known)}."
            )
        normalize_reward = check_flag("normalize_reward", normalize_reward)
        head = HeadOptions(value_head_prefix, init_value_head)
        super().__init__(pretrain_or_model, LoadOptions(**options, value_head=head), share_prefixes)
        self.normalize_reward = normalize_reward
        # Not buffers, which an engine would round to 16 bits. Each comes with the number that it last held.
        with torch.inference_mode(False):
            self._statistics = {name: (torch.zeros(1, device="cpu").float(), 0.0) for name in ("mean", "std")}

    @property
    def config(self) -> Any:
        """The transformers config. It holds `mean`, `std` and `value_head_prefix`, and is saved with the model."""
        config = base_model(self.model).config
        for name, (tensor, last) in self._statistics.items():
            if tensor.item() != last:  # written in place
                setattr(config, name, tensor.item())
            self._statistics[name] = tensor, tensor.fill_(getattr(config, name)).item()
        return config

    @property
    def mean(self) -> Tensor:
        """`config.mean` as fp32 (1,) on the CPU. Setting either sets both."""
        return self._statistics["mean"][0].fill_(self.config.mean)

    @mean.setter
    def mean(self, value: float | Tensor) -> None:
        self.config.mean = float(value)

    @property
    def std(self) -> Tensor:
        """`config.std` as fp32 (1,) on the CPU. Setting either sets both."""
        return self._statistics["std"][0].fill_(self.config.std)

    @std.setter
    def std(self, value: float | Tensor) -> None:
        self.config.std = float(value)

    @property
    def value_head_prefix(self) -> str:
        """The name of the head in `model`."""
        return base_model(self.model).value_head_prefix

    def save_pretrained(self, folder: str | os.PathLike[str], merge: bool = False) -> None:
        """Writes the adapter and the head or, with `merge` or without an adapter, the whole model, as the Actor does.

        `mean` and `std` are saved too. Call it on every rank.
        """
        config = self.config
        if config.value_head_prefix != self.value_head_prefix:
            raise ValueError(
                f"config.value_head_prefix={config.value_head_prefix!r}, but the head is {self.value_head_prefix!r}, "
                "so it would not load back; leave that setting as it was."
            )
        config.mean, config.std = float(config.mean), float(config.std)  # JSON holds no tensor
        weights.save(self.model, folder, merge)

    def _score(self, inputs: scoring.Inputs, normalize: bool, **settings: Any) -> ActorOutput:
        config = self.config
        request = scoring.ForwardRequest(
            scoring.ValueReadout(float(config.mean), float(config.std)) if normalize else scoring.ValueReadout(),
            packing=self.packing_samples,
            share=self.share_prefixes,
            attn_implementation=self._attention,
            **settings,
        )
        return ActorOutput(scoring.forward(self.model, inputs, request, self._preparation))


class Critic(_ValueModel):
    """A value model that returns the value of the state before each action.

    All parameters live in `model`, which a trainer may replace with a DeepSpeed, FSDP, DDP or compiled wrapper.

    Args:
        pretrain_or_model: a hub name, a model's or an adapter's folder, or the `model` of another value model.
        normalize_reward: return `(value - mean) / std`, with the checkpoint's `mean` and `std`.
        init_value_head: draw the head anew, as a language model's checkpoint needs. It replaces a stored one.
        value_head_prefix: the head's name, unless the checkpoint's config gives one.
        share_prefixes: with packing, compute a common prefix once. None does so when it pays and changes no result.
        options: the Actor's loading options, such as `lora_rank`, `ds_config` and `packing_samples`.
    """

    def forward(
        self,
        sequences: Tensor,
        action_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_output: bool = False,
        ring_attn_group: "torch.distributed.ProcessGroup | None" = None,
        packed_seq_lens: Sequence[int] | Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
    ) -> Any:
        """Values the last A tokens of `sequences` (B, S), each at the real token before it.

        Args:
            sequences: token ids. Padding may be anywhere, and may hold any id.
            action_mask: (B, A), which of the last A tokens are actions.
            attention_mask: (B, S), 0 at padding.
            return_output: also return an output, with `aux_loss` if the model has one.
            ring_attn_group: a process group over which to split the packed batch. Its ranks all make this call.
            packed_seq_lens: the lengths of the samples inside a single row.
            position_ids: (B, S). A return to 0 starts a new sample inside a row.

        Returns:
            fp32 values (B, A), 0 where masked, paired with the output under `return_output`.
            Without `action_mask`, the output alone, with the `values` (B, S - 1) of every token.
        """
        asked = action_mask is not None or return_output
        output = self._score(
            scoring.Inputs(sequences, attention_mask, action_mask, packed_seq_lens, position_ids),
            self.normalize_reward,
            aux_loss=bool(return_output),
            ring_attn_group=ring_attn_group,
            refusal=None if asked else "Nothing was asked for; pass action_mask or return_output=True.",
        )
        del output["scored"]
        if action_mask is None:
            return output
        values = output.pop("values")
        values = values[:, values.shape[1] - action_mask.shape[1] :].contiguous()
        return (values, output) if return_output else values


class RewardModel(_ValueModel):
    """A value model that returns one reward for each sample: the value at its last real token.

    Args:
        pretrain_or_model: a hub name, a model's or an adapter's folder, or the `model` of another value model.
        normalize_reward: in evaluation mode, return `(reward - mean) / std`, with the checkpoint's `mean` and `std`.
        init_value_head: as for `Critic`, and so are `value_head_prefix`, `share_prefixes` and the loading `options`.
    """

    def forward(
        self,
        sequences: Tensor,
        attention_mask: Tensor | None = None,
        return_output: bool = False,
        ring_attn_group: "torch.distributed.ProcessGroup | None" = None,
        pad_sequence: bool = False,
        packed_seq_lens: Sequence[int] | Tensor | None = None,
        *,
        position_ids: Tensor | None = None,
    ) -> Any:
        """Scores each row of `sequences` (B, S).

        Args:
            sequences: token ids. Padding may be anywhere, and may hold any id.
            attention_mask: (B, S), 0 at padding.
            return_output: also return an output, with `aux_loss` if the model has one.
            ring_attn_group: a process group over which to split the packed batch. Its ranks all make this call.
            pad_sequence: has no effect, as in OpenRLHF: a ring pads by itself.
            packed_seq_lens: the lengths of the samples inside a single row.
            position_ids: (B, S). A return to 0 starts a new sample inside a row.

        Returns:
            fp32 rewards (B,), 0 for a row of padding, paired with the output under `return_output`.
            With `packed_seq_lens` or `position_ids`, one for each sample that has a real token, in order.
        """
        output = self._score(
            scoring.Inputs(sequences, attention_mask, None, packed_seq_lens, position_ids),
            self.normalize_reward and not unwrapped(self.model).training,
            aux_loss=bool(return_output),
            ring_attn_group=ring_attn_group,
            last_tokens=True,
        )
        values, scored = output.pop("values"), output.pop("scored")  # (B, S)
        rewards = values.sum(1) if packed_seq_lens is None and position_ids is None else values[scored > 0]
        return (rewards, output) if return_output else rewards
