"""The public `Actor`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn

from . import weights
from .checks import check_count, check_flag, check_positive, check_tensor
from .distributed.group import Ring
from .hf.structure import has_vision
from .hf.unwrap import base_model, unwrapped
from .layers import checkpointing
from .layers.lora import adapter_off
from .layout import read_batch
from .loading import LoadOptions, load
from .ops import DEFAULT_SAVED_BYTES
from .probe import Capabilities, probe
from .rollout import Request, Rollout, Sampler
from .scoring import forward, images
from .scoring.request import ForwardRequest, failing_together


class Actor(nn.Module):
    """A causal language model that returns the log-probabilities of given tokens. docs/api.md lists every option.

    All parameters live in `model`, which a trainer may replace with a DeepSpeed, FSDP, DDP or compiled wrapper.
    """

    def __init__(
        self,
        pretrain_or_model: str | os.PathLike[str] | nn.Module,
        use_flash_attention_2: bool = False,
        bf16: bool = True,
        load_in_4bit: bool = False,
        lora_rank: int = 0,
        lora_alpha: float = 16,
        lora_dropout: float = 0,
        target_modules: str | list[str] | None = None,
        ds_config: dict[str, Any] | None = None,
        device_map: Any = None,
        packing_samples: bool = False,
        temperature: float = 1.0,
        use_liger_kernel: bool = False,
        *,
        attn_implementation: str | None = None,
        param_dtype: str | None = None,
        experts_implementation: str | None = None,
        freeze_visual_encoder: bool = False,
        share_prefixes: bool | None = None,
        max_saved_bytes: int = DEFAULT_SAVED_BYTES,
        trust_remote_code: bool = False,
        model_kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.temperature = check_positive("temperature", temperature)
        self.max_saved_bytes = check_count("max_saved_bytes", max_saved_bytes)
        self.packing_samples = check_flag("packing_samples", packing_samples)
        self.share_prefixes = None if share_prefixes is None else check_flag("share_prefixes", share_prefixes)
        if share_prefixes and not packing_samples:
            raise ValueError("share_prefixes=True shares tokens of a packed batch; pass packing_samples=True as well.")
        options = LoadOptions(
            use_flash_attention_2=use_flash_attention_2,
            bf16=bf16,
            load_in_4bit=load_in_4bit,
            lora_rank=lora_rank,
            lora_alpha=lora_alpha,
            lora_dropout=lora_dropout,
            target_modules=target_modules,
            ds_config=ds_config,
            device_map=device_map,
            packing_samples=self.packing_samples,
            use_liger_kernel=use_liger_kernel,
            attn_implementation=attn_implementation,
            param_dtype=param_dtype,
            experts_implementation=experts_implementation,
            freeze_visual_encoder=freeze_visual_encoder,
            trust_remote_code=trust_remote_code,
            model_kwargs=model_kwargs,
        )
        self.model = load(pretrain_or_model, options)
        self.is_vlm = has_vision(base_model(self.model).config)
        self._attention = options.attention
        self._capabilities: Capabilities | None = None
        self._sampler: Sampler | None = None

    def forward(
        self,
        sequences: Tensor,
        action_mask: Tensor | None = None,
        attention_mask: Tensor | None = None,
        return_output: bool = False,
        allgather_logits: bool = False,
        return_logprobs: bool = False,
        ring_attn_group: "torch.distributed.ProcessGroup | None" = None,
        packed_seq_lens: Sequence[int] | Tensor | None = None,
        return_entropy: bool = False,
        *,
        return_logits: bool = False,
        **mm_inputs: Any,
    ) -> Any:
        """Scores `sequences` (B, S). Column t of a (B, S - 1) result belongs to token t + 1, and is 0 if unscored.

        Returns fp32 log-probabilities: (B, A) for an `action_mask` (B, A) over the last A tokens, or (B, S - 1)
        with `return_logprobs`. `return_output` makes that a pair with an output that holds `entropy`, `logits`
        and `aux_loss` as asked for; on its own it returns just the output, with logits. `mm_inputs` are what a
        vision-language model's processor returns beside the token ids and the attention mask.
        """
        wants_log_probs = action_mask is not None or bool(return_logprobs)
        call = ForwardRequest(
            log_probs=wants_log_probs,
            entropy=bool(return_entropy),
            output=bool(return_output),
            logits=bool(return_logits) or not wants_log_probs,
            padded_logits=bool(allgather_logits) or not self.packing_samples,
            packing=self.packing_samples,
            share=self.share_prefixes,
            temperature=self.temperature,
            max_saved_bytes=self.max_saved_bytes,
        )
        ring = None if ring_attn_group is None else Ring.of(ring_attn_group)
        device = sequences.device if isinstance(sequences, Tensor) else torch.device("cpu")
        with failing_together(ring, device):
            check_tensor("sequences", sequences)
            mm_inputs = images.check_inputs(self.model, mm_inputs, self.packing_samples)
            capabilities = self._probed(device)
            call.check(capabilities, ring)
            batch = read_batch(sequences, attention_mask, action_mask, packed_seq_lens, capabilities.limits)
        if ring is not None:
            ring.agree(call.digest(batch, capabilities), device)
            ring = ring if ring.size > 1 else None

        layout = call.lay_out(batch, capabilities, ring)
        computed = forward.run(self.model, capabilities, call, layout, ring, self._attention, device, mm_inputs)
        log_probs, output = forward.restore(computed, call, layout, ring)

        if log_probs is None or not call.log_probs:
            return output
        if action_mask is not None:
            log_probs = log_probs[:, log_probs.shape[1] - action_mask.shape[1] :].contiguous()
        return (log_probs, output) if call.output else log_probs

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        max_new_tokens: int,
        n: int = 1,
        do_sample: bool = True,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        eos_token_id: int | Sequence[int] | Tensor | None = None,
        pad_token_id: int | None = None,
        pad_to_max: bool = False,
    ) -> Rollout:
        """Continues each prompt of `input_ids` (B, P) `n` times, as if it were alone; its responses are adjacent.

        By default tokens come from the distribution that `forward` scores. Of the checkpoint's generation config
        only the EOS and padding ids are used. With sharded weights, call it on every rank.
        """
        temperature = self.temperature if temperature is None else temperature
        request = Request(
            max_new_tokens, n, do_sample, temperature, top_k, top_p, eos_token_id, pad_token_id, pad_to_max
        )
        capabilities = self._probed(check_tensor("input_ids", input_ids).device)
        if self._sampler is None or self._sampler.capabilities is not capabilities:
            self._sampler = Sampler(capabilities)
        return self._sampler.generate(self.model, input_ids, attention_mask, request)

    def _probed(self, device: torch.device) -> Capabilities:
        if self._capabilities is None or not self._capabilities.describes(self.model, self.packing_samples):
            self._capabilities = probe(self.model, device, self.packing_samples)
        return self._capabilities

    def reference(self) -> AbstractContextManager[None]:
        """Within this context the Actor is the model it started from: adapter off, no dropout, no gradient."""
        return adapter_off(self.model)

    def save_pretrained(self, folder: str | os.PathLike[str], merge: bool = False) -> None:
        """Writes the adapter or, with `merge` or without an adapter, the whole model. Call it on every rank.

        An earlier checkpoint in `folder` is replaced in one step, and other files there are left alone.
        """
        weights.save(self.model, folder, merge)

    def inference_weights(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Copies of the base model's parameters with the adapter merged in, one at a time. Exhaust it on every rank.

        They are fp16 for an fp16 model and bf16 for any other, unless `dtype` is given.
        """
        return weights.inference_weights(self.model, dtype)

    def gradient_checkpointing_enable(
        self, gradient_checkpointing_kwargs: dict[str, Any] | None = None, *, keep_layers: int = 0
    ) -> None:
        """Recomputes each layer in backward, but for the last `keep_layers`. Not reentrant unless told so."""
        checkpointing.enable(base_model(self.model), gradient_checkpointing_kwargs, keep_layers)

    def gradient_checkpointing_disable(self) -> None:
        checkpointing.disable(base_model(self.model))

    def print_trainable_parameters(self) -> None:
        trainable, total = PeftModel.get_nb_trainable_parameters(unwrapped(self.model))
        print(f"trainable params: {trainable:,} || all params: {total:,} || trainable%: {100 * trainable / total:.4f}")
