"""Compares every causal model type in transformers with its stock self: `python -m tests.sweep [types]`.

With no types it rewrites the table in docs/models.md. It fails if any model is silently wrong.
`--export` runs only the comparison of `inference_weights(names="checkpoint")` with a saved folder.
"""

import sys
import tempfile
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from openrlhf_actor import Actor

from .distributed.zero3_steps import check_gradients
from .hybrids import HYBRIDS, QWEN4_MOE
from .loading.helpers import stir_adapter, with_same_adapter
from .oracle import gradient_error, gradients, logged, one_at_a_time, ragged_batch, scores
from .ranks import ON_THE_CPU, run_cases
from .tiny import GEMMA4_MOE, tiny_config, twin_models
from .weights.folders import assert_exports_what_it_saves

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MARK = "<!-- python -m tests.sweep writes everything below -->\n"
TOLERANCE = 1e-3
HEAD_PATHS = {"fused": "Head: fused", "scored rows": "Head: logits of", "full logits": "Head: full"}
COLUMNS = ("Padded", "Packed", "Head", "LoRA", "ZeRO-3")
LORA = {"lora_rank": 4, "target_modules": "all-linear"}
PACKED = {"packing_samples": True, "share_prefixes": True}
# What the general shrinking in tiny.py does not get right.
OVERRIDES = {
    **{name: HYBRIDS[name] for name in ("bamba", "falcon_h1", "granitemoehybrid", "llama4_text")},
    "qwen4_exp_text": QWEN4_MOE["qwen4_exp_text"],
    "deepseek_v2": {"num_experts_per_tok": 2},
    # It divides its learned scales by `initializer_range`; at the default, tiny.py's noise makes fp32 no oracle.
    "dory": {"layers": 3, "n_input_layers": 1, "n_output_layers": 1, "initializer_range": 0.5},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "gemma4_text": GEMMA4_MOE,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "inkling2_loop_text": {"unpadded_vocab_size": 131},
    "inkling2_text": {"unpadded_vocab_size": 131},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 16},
    "ministral": {"head_dim": 8},
    "nemotron": {"head_dim": 8, "num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def build(model_type):
    overrides = OVERRIDES.get(model_type, {})
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(tiny_config(model_type, **overrides)).num_parameters()
    if size > 60e6:
        raise MemoryError(f"{size} parameters")
    return twin_models(model_type, **overrides)


def expectation(stock):
    want = one_at_a_time(stock, *ragged_batch(), 0.7)
    if not want.isfinite().all():
        raise ArithmeticError("not finite")
    return want.detach(), gradients(stock, want)


def compare(actor, want, want_gradients):
    got = scores(actor, *ragged_batch())
    errors = float((got.detach() - want).abs().max()), gradient_error(gradients(actor.model, got), want_gradients)
    return "yes" if all(error < TOLERANCE for error in errors) else f"WRONG by {errors}"


def verdict(model_type, expected, **options):
    """Returns what happened, and how the head ran."""
    model = build(model_type)[0]
    try:
        with logged() as log:
            result = compare(Actor(model, temperature=0.7, **options), *expected)
    except ValueError as error:
        if type(model).__name__ not in str(error):
            raise
        return "refused", ""
    [path] = [name for name, message in HEAD_PATHS.items() if any(line.startswith(message) for line in log)]
    return result, path


def lora_verdict(model_type, **options):
    """LoRA on "all-linear" with checkpointing, against plain peft with the config that the Actor would save."""
    model, stock = build(model_type)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        actor = Actor(model, temperature=0.7, **LORA, **options)
    warned = any("puts no adapter" in str(warning.message) for warning in caught)
    stir_adapter(actor.model, 0.03)
    if model.supports_gradient_checkpointing:
        actor.gradient_checkpointing_enable()
    expected = expectation(with_same_adapter(stock, actor))
    reached = [name for name, gradient in expected[1].items() if gradient is not None and gradient.any()]
    for name in expert_weights(model):
        if not warned and not any(adapter.startswith(f"base_model.model.{name}.") for adapter in reached):
            return f"WRONG: no adapter trains in {name}"
    return compare(actor, *expected) + (", in part" if warned else "")


def export_verdict(model_type):
    """Checkpoint names against the saved folder: for a built model, and for that folder loaded with an adapter."""
    try:
        model = build(model_type)[0]
    except Exception:
        return "not run"
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert_exports_what_it_saves(Actor(model), Path(folder, "built"))
            actor = stir_adapter(Actor(Path(folder, "built"), bf16=False, **LORA))
            assert_exports_what_it_saves(actor, Path(folder, "merged"))
        except Exception as error:
            refused = isinstance(error, ValueError) and type(model).__name__ in str(error)
            return "refused" if refused else f"WRONG export: {error!r:.300}"
    return "yes"


def sweep_exports(model_types):
    verdicts = {}
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdicts[model_type] = export_verdict(model_type)
        print(model_type, verdicts[model_type], flush=True)
    if wrong := [name for name, result in verdicts.items() if "WRONG" in result]:
        sys.exit(f"Wrong: {wrong}")


def expert_weights(model):
    """The names of the modules that hold routed experts."""
    return [name for name, _ in model.named_modules() if name.endswith(".experts")]


def is_mixture(model):
    return any(
        "expert" in name or "moe" in type(module).__name__.lower()[-8:] for name, module in model.named_modules()
    )


def examine(model_type):
    """The columns of the table. That of ZeRO-3 is None if it is still to be run."""
    try:
        stock = build(model_type)[1]
        expected = expectation(stock)
    except Exception as error:
        print(f"{model_type} is not run: {error!r:.150}")
        return ["not run"] * len(COLUMNS)
    padded, head = verdict(model_type, expected)
    packed, _ = verdict(model_type, expected, **PACKED)
    if padded == "refused":
        return [padded, packed, "", "", ""]
    if "WRONG" in (export := export_verdict(model_type)):
        return [export]
    lora = lora_verdict(model_type, **(PACKED if packed == "yes" else {}))
    return [padded, packed, head, lora, None if is_mixture(stock) else ""]


def check_zero3(model_type, packing):
    """On each rank: all weights, then "all-linear", each without checkpointing."""
    quiet()
    for options in {}, LORA:
        ours, stock = build(model_type)
        actor = Actor(ours, temperature=0.7, packing_samples=packing, **options)
        if options:
            stir_adapter(actor.model, 0.03)
            stock = with_same_adapter(stock, actor)
        check_gradients(actor, stock, TOLERANCE)


def examine_on_two_ranks(rows):
    """Fills in the column of ZeRO-3."""
    cases = {name: partial(check_zero3, name, row[1] == "yes") for name, row in rows.items() if row[-1] is None}
    for name, failure in (run_cases(cases, 2, **ON_THE_CPU) if cases else {}).items():
        rows[name][-1] = "WRONG" if failure else "yes"


def table(rows):
    groups = defaultdict(list)
    for name, row in rows.items():
        groups[tuple(row)].append(name)
    lines = [f"Swept with transformers {transformers.__version__} and PyTorch {torch.__version__}.", ""]
    lines += [f"| {' | '.join(COLUMNS)} | Count | Model types |", "|---" * (len(COLUMNS) + 2) + "|"]
    for row, names in sorted(groups.items(), key=lambda item: (-item[0][:2].count("yes"), -len(item[1]))):
        lines.append(f"| {' | '.join(row)} | {len(names)} | {', '.join(f'`{n}`' for n in sorted(names))} |")
    return "\n".join([*lines, ""])


def quiet():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def main():
    quiet()
    if sys.argv[1:2] == ["--export"]:
        return sweep_exports(sys.argv[2:])
    rows = {}
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            rows[model_type] = examine(model_type)
        except Exception as error:
            rows[model_type] = [f"WRONG: unclear error {error!r:.300}"]
        print(model_type, rows[model_type], flush=True)
    examine_on_two_ranks(rows)
    if wrong := [name for name, row in rows.items() if "WRONG" in str(row)]:
        sys.exit(f"Wrong: {wrong}")
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().split(MARK)[0] + MARK + "\n" + table(rows))


if __name__ == "__main__":
    main()
