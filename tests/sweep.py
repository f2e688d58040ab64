"""Compares every causal model type in transformers with its stock self: `python -m tests.sweep [types]`.

With no types it rewrites the table in docs/models.md. It fails if any model is silently wrong.
"""

import sys
import warnings
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from openrlhf_actor import Actor

from .oracle import gradient_error, gradients, logged, one_at_a_time, ragged_batch, scores
from .tiny import tiny_config, twin_models

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
MARK = "<!-- python -m tests.sweep writes everything below -->\n"
TOLERANCE = 1e-3
HEAD_PATHS = {"fused": "Head: fused", "scored rows": "Head: logits of", "full logits": "Head: full"}
# What the general shrinking in tiny.py does not get right.
OVERRIDES = {
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "falcon_h1": {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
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


def verdict(model_type, want, want_gradients, **options):
    """Returns what happened, and how the head ran."""
    model = build(model_type)[0]
    try:
        actor = Actor(model, temperature=0.7, **options)
        with logged() as log:
            got = scores(actor, *ragged_batch())
        errors = float((got.detach() - want).abs().max()), gradient_error(gradients(model, got), want_gradients)
    except ValueError as error:
        if type(model).__name__ not in str(error):
            raise
        return "refused: " + str(error).split(": ", 1)[-1].split(". Turn")[0].split(";")[0], None
    if not all(error < TOLERANCE for error in errors):
        return f"WRONG by {errors}", None
    [path] = [name for name, message in HEAD_PATHS.items() if any(line.startswith(message) for line in log)]
    return "matches", path


def examine(model_type):
    try:
        stock = build(model_type)[1]
        want = one_at_a_time(stock, *ragged_batch(), 0.7)
        expected = want.detach(), gradients(stock, want)
        if not want.isfinite().all():
            raise ArithmeticError("not finite")
    except Exception as error:
        return None, f"{type(error).__name__}: {str(error)[:150]}"
    padded, way = verdict(model_type, *expected)
    packed, _ = verdict(model_type, *expected, packing_samples=True, share_prefixes=True)
    return (padded, packed, way), ""


def table(groups):
    def short(text):
        return {"matches": "yes"}.get(text, "refused")

    merged = defaultdict(list)
    for result, names in groups.items():
        merged[("not run",) * 3 if result is None else (short(result[0]), short(result[1]), result[2] or "")] += names
    lines = [f"Swept with transformers {transformers.__version__} and PyTorch {torch.__version__}.", ""]
    lines += ["| Padded | Packed | Head | Count | Model types |", "|---|---|---|---|---|"]
    for result, names in sorted(merged.items(), key=lambda item: (-item[0].count("yes"), -len(item[1]))):
        lines.append(f"| {' | '.join(result)} | {len(names)} | {', '.join(f'`{n}`' for n in sorted(names))} |")
    return "\n".join([*lines, ""])


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    groups, wrong = defaultdict(list), []
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            result, why = examine(model_type)
        except Exception as error:
            result, why = ("WRONG", "WRONG", None), f"unclear error {error!r:.300}"
        print(model_type, result, " ".join(why.split()), flush=True)
        groups[result].append(model_type)
        wrong += [model_type] * ("WRONG" in str(result))
    if wrong:
        sys.exit(f"Wrong: {wrong}")
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().split(MARK)[0] + MARK + "\n" + table(groups))


if __name__ == "__main__":
    main()
