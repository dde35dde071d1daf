import pytest

from tests.support import scripted


@pytest.fixture(scope="package")
def chatml(tmp_path_factory):
    return scripted.save_model(tmp_path_factory.mktemp("chatml"))
