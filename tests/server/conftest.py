import pytest

from support import ranged_models
from support.native import wide_model


@pytest.fixture(scope="session")
def fixed(tmp_path_factory):
    return wide_model(tmp_path_factory.mktemp("fixed"))


@pytest.fixture(scope="session")
def ranged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranged")
    return ranged_models.built(ranged_models.mlp(), folder, batch="1..16", length="1..32")
