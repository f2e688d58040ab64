"""docs/trainers.md in one process. Its case on two ranks is in test_openrlhf.py."""

import pytest

from ..loading.helpers import saved
from .hf_trainers import assert_accelerate_matches_stock, check_accelerate, check_trainer, check_trainer_against_stock

CASES = {
    "experts": ("mixtral", {}),
    "tied, lora, autocast": ("llama", {"lora_rank": 4, "lora_dropout": 0.2, "bf16": True}),
}


@pytest.mark.parametrize("check", [check_trainer, check_accelerate])
@pytest.mark.parametrize("case", CASES)
def test_a_resumed_run_equals_an_uninterrupted_one(check, case, tmp_path):
    family, options = CASES[case]
    check(saved(tmp_path / "base", family, layers=1, tie_word_embeddings=family == "llama"), tmp_path, **options)


def test_both_train_as_they_train_the_stock_model(tmp_path):
    base = saved(tmp_path / "base", layers=1, tie_word_embeddings=True)
    check_trainer_against_stock(base, tmp_path)
    check_accelerate(base, tmp_path)
    assert_accelerate_matches_stock(base, tmp_path, ranks=1)
