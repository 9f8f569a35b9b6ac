"""A virtualenv that holds only the client and a few named distributions, made of links so that it takes no time."""

import sysconfig
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

from tests import ROOT


def with_the_client(folder, *others):
    """Returns its interpreter."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "rollyard").symlink_to(ROOT / "client/rollyard")
    waiting = [*others, *tomllib.loads((ROOT / "client/pyproject.toml").read_text())["project"]["dependencies"]]
    while waiting:
        wanted = Requirement(waiting.pop())
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        found = distribution(wanted.name)
        for top in {file.parts[0] for file in found.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(found.locate_file(top))
                waiting += found.requires or []
    return str(folder / "bin/python")
