"""Prints the log-probability and the entropy of each token of some responses."""

import argparse
from typing import NoReturn

import torch
from transformers import AutoTokenizer

from openrlhf_actor import Actor

PAIRS = [
    ("What is the capital of France?", "The capital of France is Paris."),
    ("What is the capital of France?", "The capital of France is Lyon."),
    ("What is 7 times 8?", "7 times 8 is 56."),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--pair", nargs=2, action="append", metavar=("PROMPT", "RESPONSE"), help="may be repeated")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--no-packing", action="store_true", help="for models that cannot be packed")
    args = parser.parse_args()
    pairs = args.pair or PAIRS

    def fail(error: Exception) -> NoReturn:
        parser.error(
            str(error).replace("pretrain_or_model", "--model").replace("packing_samples=False", "--no-packing")
        )

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = "bf16" if device == "cuda" else "fp32"
    try:
        actor = Actor(args.model, param_dtype=dtype, packing_samples=not args.no_packing, temperature=args.temperature)
        tokenizer = AutoTokenizer.from_pretrained(args.model)
    except (OSError, ValueError) as error:
        fail(error)
    actor.to(device)

    def encode(prompt: str) -> list[int]:
        if tokenizer.chat_template is None:
            return tokenizer.encode(prompt)
        return tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True
        ).input_ids

    prompts = [encode(prompt) for prompt, _ in pairs]
    responses = [tokenizer.encode(response, add_special_tokens=False) for _, response in pairs]
    if not all(prompts + responses):
        parser.error("--pair needs a prompt and a response that are not empty")

    # As in a rollout: prompts padded on the left, responses on the right.
    left, right = max(map(len, prompts)), max(map(len, responses))
    rows = [[-1] * (left - len(p)) + p + r + [-1] * (right - len(r)) for p, r in zip(prompts, responses, strict=True)]
    sequences = torch.tensor(rows, device=device)
    attention_mask = sequences >= 0
    action_mask = attention_mask[:, left:]
    try:
        with torch.no_grad():
            log_probs, output = actor(sequences, action_mask, attention_mask, return_output=True, return_entropy=True)
    except ValueError as error:  # a text that is too long, or a model that turns out not to pack
        fail(error)

    for row, ((prompt, _), response) in enumerate(zip(pairs, responses, strict=True)):
        print(f"\n{prompt}\n  {'token':<16}{'log-prob':>10}{'entropy':>10}")
        for token, log_prob, entropy in zip(response, log_probs[row], output.entropy[row, -right:], strict=False):
            print(f"  {tokenizer.decode([token])!r:<16}{log_prob:>10.4f}{entropy:>10.4f}")
        print(f"  {'total':<16}{log_probs[row].sum():>10.4f}")


if __name__ == "__main__":
    main()
