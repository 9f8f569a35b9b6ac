"""The manual's commands work as they are printed, and what its pages refer to exists.

A `sh` block in the tutorial or a guide is run, unless the line before it is `<!-- needs: what -->`.
The `rollyard` commands of every block on every page are checked against the parsers and the parameter models.
"""

import importlib.util
import pkgutil
import re
import shlex
import sys
from contextlib import ExitStack, suppress
from typing import NamedTuple
from unittest import mock

import pytest
from django.core.management import call_command, get_commands, load_command_class

from jobs.catalog import benchmarks
from jobs.catalog.labels import Labels
from jobs.kind import choose_variant, run_kinds
from jobs.launch import demo
from jobs.launch.launching import Placement, launch
from jobs.models import Run
from jobs.params import validate
from jobs.recipes.config import SHIPPED
from jobs.serving.source import policy_sources
from policies.registry import backends
from simulators.perturbations.registry import factors
from simulators.registry import simulators
from tests import ROOT
from tests.jobs.recipes.behavior_stand_in import write_result
from tests.jobs.recipes.setting_up import write_recipes
from tests.support.helpers import serving, work
from tests.support.import_fixtures import hdf5

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(
    r"^(?P<needs> *<!-- needs: .+ -->\n)? *```(?P<language>\w*)\n(?P<text>(?s:.*?))^ *```$", re.MULTILINE
)
LINK = re.compile(r"\]\(([^)\s]+)\)")
PACKAGES = ["episodes", "jobs", "perf", "policies", "rollyard", "simulators", "tests", "webapp"]
FOLDERS = [*PACKAGES, ".ci", "bin", "client", "deploy", "docs", "examples", "static", "templates"]
# These only look like our paths and modules: entry-point groups, and files that exist once Rollyard is in use.
NOT_IN_THE_SOURCE = {
    *(registry.group for registry in (backends, factors, policy_sources, run_kinds, simulators)),
    "deploy/.env",
    "episodes/POLICY_TASK_INDEX_OUTCOME_eID/",
    "rollyard.json",
    "rollyard.sqlite3",
}

# These replace a command's own values, by kind of run. The example plug-in's model stands in for `tiny`, which takes
# longer to compile than all these runs take together.
SMALL = {
    "collect": {"episodes": 2, "max_steps": 20},
    "train": {"preset": "linear", "steps": 2, "batch_size": 4, "validation_episodes": 1},
    "correct": {"steps": 2, "batch_size": 4},
    "reinforce": {"iterations": 1, "groups": 1, "group_size": 2, "batch_size": 4, "validation_episodes": 0},
    "evaluate": {"episodes": 1, "max_steps": 20},
    "stress": {"episodes": 1, "max_steps": 5},
}
CHEAP_BENCHMARKS = {r"metaworld/[\w-]+": "toy/point"}
ACTIVATE = ["source", ".venv/bin/activate"]


class Command(NamedTuple):
    words: list[str]
    runnable: bool


def commands_of(page):
    for block in FENCED.finditer(page.read_text()):
        if block["language"] == "sh":
            for line in block["text"].replace("\\\n", " ").splitlines():
                if words := shlex.split(line, comments=True):
                    yield Command(words, runnable=not block["needs"])


def guides():
    """The tutorial, and then the pages in the README's table of guides, in its order."""
    table = (ROOT / "README.md").read_text().split("\n## Guides\n")[1].split("\n## ")[0]
    return [ROOT / "docs/tutorial.md", *(ROOT / target for target in LINK.findall(table))]


def parsed(name, arguments):
    return load_command_class(get_commands()[name], name).create_parser("rollyard", name).parse_args(arguments)


def launch_values(options):
    return dict(pair.split("=", 1) for pair in options.settings_given)


def parameter_model(kind, values):
    return choose_variant(kind, values)[1].form_model(values)


def page_name(page):
    return page.name


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_every_command_has_valid_arguments(page, records, tmp_path, monkeypatch):
    recipes = {name: {"python": sys.executable, "directory": tmp_path} for name in SHIPPED}
    monkeypatch.setenv("ROLLYARD_RECIPES", str(write_recipes(tmp_path / "recipes.toml", {}, **recipes)))
    for words, _ in commands_of(page):
        if words[0] == "bin/start":
            parsed("up", words[1:])
        elif words[0] == "rollyard":
            options = parsed(words[1], words[2:])
            if words[1] == "launch":
                values = launch_values(options)
                for shared in (Placement, Labels):
                    validate(shared, {name: values.pop(name) for name in shared.model_fields if name in values})
                validate(parameter_model(options.kind, values), values)
                for name in {"benchmark", "validate_on", "check_against"} & set(values):
                    benchmarks.find(values[name])


def shrunk(kind, values, replacements):
    """`replacements` maps patterns in the values to what takes their place."""
    for pattern, replacement in replacements.items():
        values = {name: re.sub(pattern, replacement, str(value)) for name, value in values.items()}
    accepted = parameter_model(kind, values).model_fields
    return values | {name: value for name, value in SMALL.get(kind, {}).items() if name in accepted}


@pytest.fixture
def after_the_demo(home, runs_in_process, example_plug_in, admin_user, tmp_path, monkeypatch):
    """A home with the demo's dataset and policy, and a working folder with the files that the guides name."""

    def launch_small(kind, values, **options):
        if kind in ("collect", "train"):  # no guide needs the demo's other runs
            return launch(kind, shrunk(kind, values, CHEAP_BENCHMARKS), inline=True, **options)
        return None

    monkeypatch.setattr(demo, "launch", launch_small)
    for run in demo.queue_demo(admin_user).runs.order_by("pk"):
        work(run)
    hdf5(tmp_path / "lift.hdf5")
    write_result(tmp_path / "eval_logs", "metrics", "radio_1_0", 1.0, 3)
    monkeypatch.chdir(tmp_path)


def launch_inline(options, replacements):
    values = shrunk(options.kind, launch_values(options), replacements)
    with mock.patch("signal.signal"):  # or the command would keep pytest's Ctrl-C
        call_command("launch", options.kind, *(f"{name}={value}" for name, value in values.items()), "--inline")


@pytest.mark.ci
def test_the_commands_of_the_tutorial_and_the_guides_succeed(after_the_demo):
    replacements = dict(CHEAP_BENCHMARKS)
    with ExitStack() as servers:
        for page in guides():
            for words, runnable in commands_of(page):
                if not runnable or words == ACTIVATE:
                    continue
                where = f"{page.name}: {shlex.join(words)}"
                assert words[0] == "rollyard", f"This test cannot run {where}"
                name, *arguments = words[1:]
                if name == "launch":
                    launch_inline(parsed(name, arguments), replacements)
                elif name.startswith("serve_"):  # on a free port, which later commands get in place of the page's
                    port = servers.enter_context(serving(name, *arguments))
                    replacements[rf":{parsed(name, arguments).port}\b"] = f":{port}"
                else:
                    call_command(name, *arguments)
                for run in Run.objects.all():
                    assert (run.status, run.error, run.result.get("errors", 0)) == ("succeeded", "", 0), where


def prose_of(page):
    return FENCED.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_and_pictures_resolve(page):
    broken = []
    for link in LINK.findall(prose_of(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = {ROOT / link for link in LINK.findall((ROOT / "README.md").read_text())}
    assert set(PAGES) - listed == {ROOT / "README.md"}


def path_exists(text):
    """A word in capitals, as in `simulators/NAME/pins.txt`, stands for any name."""
    return (ROOT / text).exists() or any(ROOT.glob(re.sub("[A-Z]{2,}", "*", text)))


def name_exists(dotted):
    with suppress(ModuleNotFoundError):
        if importlib.util.find_spec(dotted):  # which spares importing the module itself
            return True
    try:
        pkgutil.resolve_name(dotted)
    except (ImportError, AttributeError):
        return False
    return True


# The changelog also names what earlier versions had.
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=page_name)
def test_named_files_and_modules_exist(page):
    folders = "|".join(map(re.escape, FOLDERS))
    packages = "|".join(PACKAGES)
    words = {word for code in re.findall(r"`([^`]+)`", prose_of(page)) for word in code.split()} - NOT_IN_THE_SOURCE
    paths = [word for word in words if re.fullmatch(rf"({folders})/[\w./*-]*", word)]
    names = [word for word in words if re.fullmatch(rf"({packages})(\.\w+)+", word)]
    assert [path for path in paths if not path_exists(path)] == []
    assert [name for name in names if not name_exists(name)] == []
