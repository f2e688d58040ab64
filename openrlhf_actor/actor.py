"""The public `Actor`."""

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from . import scoring, weights
from .checks import check_count, check_flag, check_temperature
from .facade import Facade
from .hf.structure import has_vision
from .hf.unwrap import base_model
from .loading import LoadOptions
from .ops import DEFAULT_SAVED_BYTES
from .rollout import Request, Rollout, Sampler, Settings
from .scoring.outputs import ActorOutput

_BY_ACTION = ("log_probs", "last_hidden_state", "top_ids", "top_log_probs", "score_log_probs", "divergence")  # (B, A)


class Actor(Facade):
    """A causal language model that returns the log-probabilities of given tokens.

    All parameters live in `model`, which a trainer may replace with a DeepSpeed, FSDP, DDP or compiled wrapper.

    Args:
        pretrain_or_model: a hub name, a model's or an adapter's folder, or a built model.
        use_flash_attention_2: the same as `attn_implementation="flash_attention_2"`.
        bf16: load in bf16. False keeps the checkpoint's dtype.
        load_in_4bit: quantize the linear layers to bitsandbytes' NF4.
        lora_rank: the rank of a new LoRA adapter; 0 adds none.
        lora_alpha: that adapter's scale, times its rank.
        lora_dropout: the dropout on that adapter's input.
        target_modules: the layers to adapt: names, a regular expression or "all-linear". None is peft's default.
        ds_config: DeepSpeed's configuration. At ZeRO stage 3 the weights are partitioned as they load.
        device_map: as in transformers.
        packing_samples: drop the padding, and run all samples as one row.
        temperature: results are those of `softmax(logits / temperature)`.
        use_liger_kernel: put Liger's norm, MLP and RoPE kernels into this model.
        attn_implementation: the attention kernel. None takes the fastest that is correct.
        param_dtype: "bf16", "fp16" or "fp32". It wins over `bf16`.
        experts_implementation: transformers' kernel for a mixture of experts.
        freeze_visual_encoder: train only the language model of a vision-language model.
        share_prefixes: with packing, compute a common prefix once. None does so when it pays and changes no result.
        max_saved_bytes: what the head may keep from one forward for its backward.
        trust_remote_code: let the checkpoint's own code run.
        model_kwargs: further keywords for `from_pretrained`.
        compile_layers: run the decoder layers through `torch.compile`. None does so where it pays and works.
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
        compile_layers: bool | None = None,
    ) -> None:
        temperature = check_temperature("temperature", temperature)
        max_saved_bytes = check_count("max_saved_bytes", max_saved_bytes)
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
            packing_samples=check_flag("packing_samples", packing_samples),
            use_liger_kernel=use_liger_kernel,
            attn_implementation=attn_implementation,
            param_dtype=param_dtype,
            experts_implementation=experts_implementation,
            freeze_visual_encoder=freeze_visual_encoder,
            trust_remote_code=trust_remote_code,
            model_kwargs=model_kwargs,
            compile_layers=compile_layers,
        )
        super().__init__(pretrain_or_model, options, share_prefixes)
        self.temperature, self.max_saved_bytes = temperature, max_saved_bytes
        self._reference = weights.Reference(self.model)
        self.is_vlm = has_vision(base_model(self.model).config)
        self._sampler = Sampler(self._preparation)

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
        position_ids: Tensor | None = None,
        return_hidden_states: bool = False,
        return_top_k: int | None = None,
        score_ids: Tensor | None = None,
        support_ids: Tensor | None = None,
        teacher: "Actor | None" = None,
        divergence_beta: float = 1.0,
        return_routed_experts: bool = False,
        routed_experts: Tensor | None = None,
        **mm_inputs: Any,
    ) -> Any:
        """Scores `sequences` (B, S). Column t of a (B, S - 1) result belongs to token t + 1, and is 0 if unscored.

        Args:
            sequences: token ids. Padding may be anywhere, and may hold any id.
            action_mask: (B, A), which of the last A tokens to score.
            attention_mask: (B, S), 0 at padding.
            return_output: also return an output, with `aux_loss` and whatever the arguments below ask for.
            allgather_logits: with packing, give logits as (B, S, V) and not as (1, real tokens, V).
            return_logprobs: without `action_mask`, score every token.
            ring_attn_group: a process group over which to split the packed batch. Its ranks all make this call.
            packed_seq_lens: the lengths of the samples inside a single row.
            return_entropy: put the entropy (B, S - 1) in the output.
            return_logits: put the untempered logits in the output.
            position_ids: (B, S). A return to 0 starts a new sample inside a row, as flattening collators mark it.
            return_hidden_states: put the head's input, `last_hidden_state` (B, A, H), in the output.
            return_top_k: put this many likeliest tokens in the output, as `top_ids` and `top_log_probs` (B, A, k).
            score_ids: (B, A, K), padded with -1. The output gets their `score_log_probs`, over the whole vocabulary.
            support_ids: (B, A, K), padded with -1. Normalise each token's log-probability over these ids and itself,
                as a sampler with top-k or top-p did. A column of only -1 means the whole vocabulary.
            teacher: an Actor with the same vocabulary. The output gets the `divergence` (B, A) from it.
            divergence_beta: 1 is KL(self || teacher), 0 is KL(teacher || self), and between them a generalised JSD.
            return_routed_experts: put each token's experts, `routed_experts` (B, S, MoE layers, K), in the output.
            routed_experts: use these experts, with weights from the live router. It may have S - 1 tokens, or all
                layers. -1 routes freely.
            mm_inputs: what a vision-language model's processor returns beside the ids and the attention mask.

        Returns:
            fp32 log-probabilities, (B, A) or (B, S - 1), paired with the output under `return_output`.
            If they are not asked for, the output alone; it has logits if nothing but entropy is asked for either.
        """
        wants_log_probs = action_mask is not None or bool(return_logprobs)
        readouts = {
            "return_hidden_states=True": return_hidden_states,
            "return_top_k": return_top_k is not None,
            "score_ids": score_ids is not None,
            "teacher": teacher is not None,
            "return_routed_experts=True": return_routed_experts,
        }
        reads_head = wants_log_probs or any(readouts.values())
        asked = {"return_entropy=True": return_entropy, "return_logits=True": return_logits, **readouts}
        readout = scoring.LogProbReadout(
            self.temperature, bool(return_entropy), self.max_saved_bytes, return_top_k, divergence_beta
        )
        request = scoring.ForwardRequest(
            readout=readout if reads_head or return_entropy else None,
            logits=bool(return_logits) or not reads_head,
            padded_logits=bool(allgather_logits) or not self.packing_samples,
            aux_loss=bool(return_output),
            packing=self.packing_samples,
            share=self.share_prefixes,
            attn_implementation=self._attention,
            ring_attn_group=ring_attn_group,
            hidden_states=bool(return_hidden_states),
            routed_experts=bool(return_routed_experts),
            teacher=teacher._as_teacher() if isinstance(teacher, Actor) else None,
            refusal=_why_refused(wants_log_probs, return_output, asked, support_ids, teacher),
        )
        batch = sequences, attention_mask, action_mask, packed_seq_lens, position_ids
        inputs = scoring.Inputs(*batch, mm_inputs, score_ids, support_ids, routed_experts)
        output = ActorOutput(scoring.forward(self.model, inputs, request, self._preparation))

        if action_mask is not None:
            for name in [name for name in _BY_ACTION if name in output]:
                output[name] = output[name][:, output[name].shape[1] - action_mask.shape[1] :].contiguous()
        log_probs = output.pop("log_probs", None)
        if not wants_log_probs:
            return output
        return (log_probs, output) if return_output else log_probs

    def _as_teacher(self) -> scoring.Teacher:
        settings = self.temperature, self.packing_samples, self.share_prefixes, self._attention
        return scoring.Teacher(self.model, self._preparation, *settings)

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
        min_p: float | None = None,
        suppress_tokens: Sequence[int] | Tensor | None = None,
        stop_strings: str | Sequence[str] | None = None,
        tokenizer: Any = None,
        generator: torch.Generator | None = None,
        return_support: bool = False,
        return_routed_experts: bool = False,
        progress: bool = False,
        **mm_inputs: Any,
    ) -> Rollout:
        """Continues each prompt of `input_ids` (B, P) `n` times, as if it were alone; its responses are adjacent.

        By default tokens come from the distribution that `forward` scores. Of the checkpoint's generation config
        only the EOS and padding ids are used. With sharded weights, call it on every rank.

        Args:
            input_ids: the prompts. Padding may be anywhere.
            attention_mask: (B, P), 0 at padding.
            max_new_tokens: the longest response.
            n: responses to each prompt.
            do_sample: False is greedy.
            temperature: by default the Actor's own.
            top_k: sample from this many of the likeliest tokens.
            top_p: sample from the likeliest tokens that together have this probability.
            eos_token_id: the id or ids that end a response; `[]` never stops.
            pad_token_id: by default the checkpoint's, else the first EOS.
            pad_to_max: pad responses to `max_new_tokens`, not to the longest one.
            min_p: sample from the tokens that are at least this share as likely as the likeliest.
            suppress_tokens: ids that are never chosen.
            stop_strings: a response ends with the token that completes one of these in its text.
            tokenizer: decodes that text.
            generator: the source of random numbers, on any device. By default PyTorch's own.
            return_support: with `top_k`, record the ids that each token was drawn from in `support_ids`.
            return_routed_experts: record each token's experts in `routed_experts`, for `forward` to replay.
            progress: show a progress bar.
            mm_inputs: what a vision-language model's processor returns for these prompts, beside the ids and the mask.
        """
        request = Request(
            max_new_tokens=max_new_tokens,
            n=n,
            do_sample=do_sample,
            temperature=self.temperature if temperature is None else temperature,
            top_k=top_k,
            top_p=top_p,
            eos_token_id=eos_token_id,
            pad_token_id=pad_token_id,
            pad_to_max=pad_to_max,
            min_p=min_p,
            suppress_tokens=suppress_tokens,
            stop_strings=stop_strings,
            tokenizer=tokenizer,
            generator=generator,
            return_support=return_support,
            return_routed_experts=return_routed_experts,
            progress=progress,
            policy_temperature=self.temperature,
        )
        settings = Settings(self.packing_samples, self._attention, self.compile_layers)
        return self._sampler.generate(self.model, input_ids, attention_mask, request, settings, mm_inputs)

    def reference(self, *, adapter: str | None = None) -> AbstractContextManager[None]:
        """Within this context the Actor is its reference policy, with no dropout and no gradient.

        Args:
            adapter: "off" is the base model. "initial" is the adapter as it was when the Actor was built, for RL
                after LoRA finetuning. None is "off", and warns once if the adapter came from a folder.
        """
        return self._reference.context(self, self.model, adapter)

    def save_pretrained(self, folder: str | os.PathLike[str], merge: bool = False) -> None:
        """Writes the adapter or, with `merge` or without an adapter, the whole model. Call it on every rank.

        `Actor(folder)` then gives the same scores: an adapter is saved with whatever has changed in its base model.
        An earlier checkpoint in `folder` is replaced in one step, and other files there are left alone.
        """
        weights.save(self.model, folder, merge)

    def inference_weights(
        self, dtype: torch.dtype | None = None, *, names: str = "model"
    ) -> Iterator[tuple[str, Tensor]]:
        """Copies of the base model's parameters with the adapter merged in, one at a time. Iterate on every rank.

        Args:
            dtype: the type of every floating-point tensor. None is fp16 for an fp16 model and bf16 for any other,
                but for buffers, which keep theirs, and the weights that the model keeps in fp32, such as some routers.
            names: "model" follows `named_parameters()`. "checkpoint" gives the names, layouts and persistent buffers
                that `save_pretrained(merge=True)` writes, which is what vLLM and SGLang load.
        """
        return weights.inference_weights(self.model, dtype, names)


def _why_refused(log_probs: bool, output: bool, asked: dict[str, bool], support_ids: Any, teacher: Any) -> str | None:
    """What is wrong with a forward's flags. `asked` holds the arguments whose results go into the output."""
    if teacher is not None and not isinstance(teacher, Actor):
        return f"teacher has type {type(teacher).__name__}; pass an Actor, as Actor(model)."
    if not log_probs and not output:
        return "Nothing was asked for; pass action_mask, return_logprobs=True or return_output=True."
    if not log_probs and support_ids is not None:
        return "support_ids changes only the log-probabilities; pass action_mask or return_logprobs=True as well."
    if not output and (flag := next((name for name, given in asked.items() if given), None)):
        return f"{flag} puts its result in the output; pass return_output=True as well."
    return None
