import pytest


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return tmp_path / "100% db"
    return request.getfixturevalue("postgres").create()
