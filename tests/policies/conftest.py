"""What takes long to make. The modules that use it are in the xdist group "back ends", so that it is made once."""

import pytest

from tests.support.training import demonstrations, fit


@pytest.fixture(scope="session")
def point_demonstrations(toy_url, tmp_path_factory):
    return demonstrations(toy_url, tmp_path_factory.mktemp("demonstrations"), 100)


@pytest.fixture(scope="session")
def tiny(point_demonstrations, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("tiny")
    return fit(point_demonstrations, scratch, steps=500, save_steps=[1, 490, 500], model={"execute": 2})
