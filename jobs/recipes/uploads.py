"""Which uploads a recipe may load, and how. A weights file can hold code, which would run on a worker."""

import re

from jobs.errors import BadParameters, RunFailed
from jobs.models.checkpoints import Uploader
from jobs.processes.process import ProcessFailed, output_of
from jobs.recipes.commands import Invocation
from jobs.recipes.schema import Recipe
from rollyard.shims import weights_only as torch_settings

_SAFE_TORCH = (2, 6)  # before it, weights-only loading could be made to run code (CVE-2025-32434)
# Reads the version of the torch that the recipe would import. Importing it would take seconds.
_TORCH_VERSION = """
import importlib.util, os, runpy, sys
sys.path[:0] = sys.argv[1:]
if (torch := importlib.util.find_spec("torch")) and torch.origin:
    print("torch", runpy.run_path(os.path.join(os.path.dirname(torch.origin), "version.py"))["__version__"])
"""


def require_permission(recipe: Recipe, uploader: Uploader) -> None:
    """An administrator can make workers run code anyway, though not with a limited token."""
    if not (recipe.member_uploads or uploader.administrator):
        problem = (
            f"The recipe '{recipe.name}' does not load what was uploaded by a member or with a limited token, because "
            "a weights file can hold code. An administrator can allow it with `member_uploads = true` under "
            f"[recipes.{recipe.name}] in recipes.toml."
        )
        raise BadParameters({"recipe": problem})


def weights_only(recipe: Recipe, invocation: Invocation) -> Invocation:
    """The same command with torch's weights-only loading forced. Raises RunFailed if its torch is too old for that."""
    python, environment = invocation.arguments[0], dict(invocation.environment)
    torch_settings.force(environment)
    try:
        found = output_of([python, "-c", _TORCH_VERSION, str(invocation.directory or "")], environment)
    except ProcessFailed as error:
        raise RunFailed(f"Cannot tell which torch {python} has, so no upload is loaded: {error}") from error
    for version in re.findall(r"^torch (.*)", found, re.MULTILINE):
        if tuple(map(int, re.findall("[0-9]+", version)[:2])) < _SAFE_TORCH:
            raise RunFailed(
                f"The recipe '{recipe.name}' has torch {version}, whose weights-only loading can be made to run code. "
                f"Uploads are loaded only with torch 2.6 or later. Upgrade it in {python}."
            )
    return invocation._replace(environment=environment)
