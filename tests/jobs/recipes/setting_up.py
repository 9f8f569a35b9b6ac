"""Writes an administrator's recipes.toml."""

import json
import sys
from pathlib import Path

HERE = Path(__file__).parent


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(name)} = {toml(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def write_recipes(file, mappings=None, **recipes):
    tables = {"recipes": recipes, "mappings": mappings or {}}
    file.parent.mkdir(exist_ok=True)
    file.write_text("\n".join(f"{section} = {toml(entries)}" for section, entries in tables.items()))
    return file


EYES = {
    "cameras": [{"key": ["eyes", "main"], "position": 0}],
    "state": [{"key": "joints"}],
    "prompt": "say",
    "image_size": 16,
    "pixels": "channels_first",
    "execute": 3,
}
_TRAIN = [
    *("external_tool.py", "train", "--out={work}/out", "--steps={steps}", "--note={note}", ["--tag", "{tags}"]),
    *("--fail-at={fail_at}", "--pause-at={pause_at}", {"when": "loud", "then": ["--loud"]}),
]
TOOL = {
    "title": "Mean",
    "python": sys.executable,
    "directory": HERE,
    "mapping": "eyes",
    "parameters": {
        "steps": {"type": "integer", "default": 6, "minimum": 1},
        "gain": {"type": "number", "default": 1.0, "serving": True},
        "note": {"type": "text"},
        "tags": {"type": "words", "pattern": "[a-z]+"},
        "loud": {"type": "flag"},
        "fail_at": {"type": "integer"},
        "pause_at": {"type": "integer"},
    },
    "train": {
        "dataset": {"format": "hdf5", "at": "data.hdf5"},
        "prepare": [["external_tool.py", "prepare", "--data={dataset}", "--out={work}"]],
        "command": _TRAIN,
        "resume": [*_TRAIN, "--resume={latest}"],
        "output": "out",
        "metrics": r"\[it (?P<step>\d+)\] (?P<values>.*)",
        "cluster": {"RANK": "{rank}", "WORLD": "{hosts}", "LEADER": "{coordinator_host}:{coordinator_port}"},
    },
    "checkpoints": {"name": r"step_(?P<step>\d+)", "finished": ["done"], "leave_out": ["optimiser"]},
    "serve": {"command": ["external_tool.py", "serve", "--out={checkpoint}", "--port={port}", "--gain={gain}"]},
}
