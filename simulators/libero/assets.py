"""Puts LIBERO's meshes and textures where its package looks first. It runs in LIBERO's virtualenv."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

_REPOSITORY = "lerobot/libero-assets"
_FOLDERS = ("articulated_objects", "stable_scanned_objects", "turbosquid_objects", "stable_hope_objects", "scenes")


def package_folder() -> Path:
    spec = importlib.util.find_spec("libero")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("hf-libero is not installed in this virtualenv")
    return Path(next(iter(spec.submodule_search_locations)), "libero")


def main() -> None:
    from huggingface_hub import snapshot_download  # type: ignore[import-not-found,unused-ignore]

    target = package_folder() / "assets"
    try:
        if copy := os.environ.get("ROLLYARD_LIBERO_ASSETS"):
            shutil.copytree(copy, target, dirs_exist_ok=True)
        else:
            snapshot_download(_REPOSITORY, repo_type="dataset", local_dir=target)
    except OSError as error:
        advice = f"Without the Hub, set ROLLYARD_LIBERO_ASSETS to a copy of the dataset {_REPOSITORY}."
        sys.exit(f"{' '.join(str(error).split())[:400]}\n{advice}")
    if missing := [name for name in _FOLDERS if not (target / name).is_dir()]:
        sys.exit(f"The assets from {copy or _REPOSITORY} lack {', '.join(missing)}.")


if __name__ == "__main__":
    main()
