import pytest

from ..loading.helpers import saved
from .oracle import saved_classifier


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a `LlamaForSequenceClassification` with one label."""
    return saved_classifier(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("language_model"), tie_word_embeddings=True)
