"""Rollyard's own commit and packages, whether it runs from a checkout, a git URL or a wheel."""

import json
import platform
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from django.conf import settings

from rollyard import provenance
from rollyard.version import __version__


def own_code() -> dict[str, Any]:
    """As it is on the disk, which is what a run's new process loads, even if this one began before an upgrade."""
    return _source(settings.BASE_DIR) | {
        "name": __version__,
        "command": provenance.command_line(sys.orig_argv),
        "python": platform.python_version(),
        "packages": provenance.packages_on(sys.path),
    }


def _source(folder: Path) -> dict[str, Any]:
    """An installed package asks no git, because its virtualenv may lie in somebody else's repository."""
    installed = next(iter(metadata.distributions(name="rollyard", path=[str(folder)])), None)
    if installed is None:
        return provenance.describe(folder, diff=provenance.diff_is_asked_for())
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    if "vcs_info" not in origin:
        return {"note": "It was installed as a package, which names no commit."}
    return {"commit": origin["vcs_info"]["commit_id"], "dirty": False, "remote": provenance.scrub(origin["url"])}
