from functools import partial

import pytest

from tests.jobs.recipes.setting_up import write_recipes


@pytest.fixture
def set_up(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_RECIPES", str(tmp_path / "recipes.toml"))
    return partial(write_recipes, tmp_path / "recipes.toml")
