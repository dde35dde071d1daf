from functools import cache

import pytest

from tests.support import seeing


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    return cache(lambda family: seeing.write_files(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def encoder(folder_of):
    return seeing.encoder_of(folder_of("qwen3_vl"))
