"""The rules of the layout that import-linter cannot state."""

import pkgutil
import re

import pytest

from jobs.kind import Executor, run_kinds
from policies.registry import backends
from tests import ROOT

PACKAGES = ("client", "episodes", "jobs", "policies", "simulators", "templates", "webapp")


def branches_on(word, names):
    """Comparisons of something called `word` with one of the names, in Python, in a query or in a template."""
    return re.compile(rf"""{word}(__in)?\W{{0,3}}\s*(==|!=|=|in)\s*[(\[{{]?["']({"|".join(names)})["']""")


@pytest.mark.parametrize(
    "line",
    ['run.kind == "train"', 'filter(run__kind="train")', "{% if run.kind != 'train' %}", 'kind in ("train", "x")'],
)
def test_the_search_finds_a_branch(line):
    assert branches_on("kind", ["train"]).search(line)


def test_nothing_outside_its_folder_branches_on_the_name_of_a_kind_or_a_back_end():
    patterns = branches_on("kind", run_kinds.built_in), branches_on("backend", backends.built_in)
    files = [
        file for package in PACKAGES for ending in ("py", "html") for file in (ROOT / package).rglob(f"*.{ending}")
    ]
    found = [
        f"{file}: {match[0]}"
        for file in files
        if "migrations" not in file.parts
        for pattern in patterns
        for match in pattern.finditer(file.read_text())
        if not file.parent.name.startswith(match[3])
    ]
    assert len(files) > 300 and found == []


def test_jobs_has_at_most_six_modules_of_its_own():
    assert 0 < len(list((ROOT / "jobs").glob("*.py"))) <= 6


def test_no_test_module_imports_another():
    importing = re.compile(r"^\s*(from|import) tests\b.*\btest_", re.MULTILINE)
    assert [file for file in (ROOT / "tests").rglob("*.py") if importing.search(file.read_text())] == []


@pytest.mark.parametrize("name", [name for name in run_kinds.built_in if run_kinds.get(name).on_workers])
def test_every_variant_of_a_kind_names_an_executor(name):
    kind = run_kinds.get(name)
    for each in (kind, *kind.variants.values()):
        assert issubclass(pkgutil.resolve_name(each.executor), Executor)
