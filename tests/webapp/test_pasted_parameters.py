"""Parameters with the invisible characters of pasted text, and commands in a locale that has only ASCII."""

import json
import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
from django.core.management import CommandError, call_command

from jobs.errors import BadParameters
from jobs.recipes import config
from tests.support.checkpoint_folders import POINTER
from tests.support.helpers import MANAGE
from webapp import cli
from webapp.management.arguments import read_pairs, read_params

PROMPT = "attention\xa0! ouvre la boîte\xa0#3\u200cvite"
MEANT = {"path": "/data/a b", "prompt": PROMPT, "config": {"cameras": ["top", "wrist"]}}
# Each ~ is a space, and each ^ is nothing.
FILES = {
    "a.yaml": f"^path^:~/data/a b~\nprompt:~~{PROMPT}^\n~\nconfig:~\n~~cameras:\n~~-~top\n~~-~^wrist\n",
    "b.yml": f'path:~"/data/a b"~\r\nprompt:~>-\r\n~~{PROMPT}\r\nconfig:\r\n~ cameras:~[top,~wrist]\r\n',
    "c.toml": f'^path~=~\'/data/a b\'~# it\'s here\nprompt^ =~"""{PROMPT}"""\n[config]~\n~cameras=["top",~\'wrist\']',
    "d.json": f'{{~"path":~"/data/a b",^\n~~"prompt"~:"{PROMPT}",~"config":~{{"cameras":~["top",~"wrist"]}}}}~',
}


def read(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return read_params(tmp_path / name)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("space", "nothing"), [(" ", ""), ("\xa0", "\u200b"), ("\u202f", "\ufeff"), ("\u3000", "\u200e")]
)
def test_a_file_means_what_it_looks_like_and_its_prompt_stays_as_typed(tmp_path, name, space, nothing):
    assert read(tmp_path, name, FILES[name].replace("~", space).replace("^", nothing)) == MEANT


def test_a_line_of_a_text_stays_as_typed_though_it_looks_like_a_key(tmp_path):
    assert read(tmp_path, "a.yaml", "notes: |\n  Note\xa0:\xa0a\nname:\xa0b") == {
        "notes": "Note\xa0:\xa0a\n",
        "name": "b",
    }


@pytest.mark.parametrize(
    "line",
    ["prompt: open\xa0# the box", 'tags: [a,\xa0"b"]', "config: {a:\xa01}", "pro\u200bmpt: a", 'prompt: "a"\xa0# b'],
)
def test_where_yaml_could_be_read_two_ways_the_character_and_its_line_are_named(tmp_path, line):
    with pytest.raises(
        BadParameters, match=r"[Ll]ine 2 has the character U\+(00A0 \(no-break|200B \(zero width) space"
    ):
        read(tmp_path, "a.yaml", f"path: /data\n{line}\n")


def test_recipes_may_be_pasted_too(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLYARD_RECIPES", str(file := tmp_path / "recipes.toml"))
    file.write_bytes('\u200b[recipes.lerobot]\n\xa0\xa0python\xa0=\u2009"python"\ntitle = "Le\xa0Robot"\xa0'.encode())
    assert config.find("lerobot", "serve").title == "Le\xa0Robot"
    file.write_bytes(POINTER)
    assert "recipes.toml is a Git LFS pointer" in config.load().errors[""]


@pytest.mark.parametrize("name", FILES)
def test_a_parameter_file_that_is_a_pointer_is_named(tmp_path, name):
    with pytest.raises(BadParameters, match=f"{name} is a Git LFS pointer"):
        read(tmp_path, name, POINTER.decode())


def test_arguments_lose_what_surrounds_them_and_an_error_names_what_is_within(records):
    assert read_pairs(["\u200bpath\xa0=\u202a/data\u202c", f"prompt={PROMPT}"]) == {"path": "/data", "prompt": PROMPT}
    for wrong in ("episodes=1\u202f000", "epi\u200bsodes=1", "episodes\xa01"):
        with pytest.raises(CommandError, match=r"As given, it has the character U\+"):
            call_command("launch", "evaluate", "policy=zero", "benchmark=toy/point", wrong)


@pytest.mark.parametrize(
    "line",
    ["launch\xa0import", "launch import prompt=a\xa0name=b", "launch import name=a\xa0--wait", "up --port\xa080"],
)
def test_arguments_that_a_no_break_space_joins_are_refused(line, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rollyard", *line.split(" ")])
    monkeypatch.setattr(cli, "_run", pytest.fail)
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert "U+00A0 (no-break space)" in capsys.readouterr().err


def test_accents_in_files_paths_arguments_and_output_survive_an_ascii_locale(home, tmp_path):
    with h5py.File(data := tmp_path / "démo.hdf5", "w") as file:
        file["data/demo_0/actions"] = file["data/demo_0/obs/state"] = np.arange(6.0).reshape(3, 2)
    (tmp_path / "a.yaml").write_text(f"path:\xa0{data}\nprompt: ouvre la boîte\n", "utf-8")
    ascii_only = os.environ | {"LC_ALL": "C", "LANG": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [*MANAGE, "launch", "import", "name=boîte", "--file", tmp_path / "a.yaml", "--inline"]
    done = subprocess.run(command, env=ascii_only, capture_output=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    assert (run["params"]["name"], run["params"]["prompt"], run["status"]) == ("boîte", "ouvre la boîte", "succeeded")
    assert run["result"]["episodes"] == 1
