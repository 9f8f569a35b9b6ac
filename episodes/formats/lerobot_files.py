"""A LeRobot dataset's files, in a folder or on the Hugging Face Hub. Only listed names can be opened."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from episodes.formats.sources import SourceError

HUB = "hf://"


class Folder:
    """`names` are relative, with forward slashes. A HubRepository has the same `names` and `get`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self.names = {
            Path(folder, name).relative_to(root).as_posix()
            for top in root.iterdir()
            if not top.name.startswith(".")
            for folder, _, names in os.walk(top)
            for name in names
            if not name.startswith(".")
        }

    def get(self, name: str) -> Path:
        return self._root / name


class HubRepository:
    """Downloads a file when it is first needed, so that a preview fetches little. All come from one commit."""

    def __init__(self, address: str, downloads: Path) -> None:
        from huggingface_hub import HfApi

        self._id, _, revision = address.removeprefix(HUB).partition("@")
        self._api, self._downloads = HfApi(endpoint=os.environ.get("HF_ENDPOINT")), downloads
        with self._fetching("the list of files"):
            info = self._api.dataset_info(self._id, revision=revision or None, timeout=30)
        self._commit, self.names = info.sha, {file.rfilename for file in info.siblings or ()}

    def get(self, name: str) -> Path:
        with self._fetching(name):
            path = self._api.hf_hub_download(
                self._id, name, repo_type="dataset", revision=self._commit, cache_dir=self._downloads
            )
        return Path(path)

    @contextmanager
    def _fetching(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client lets its HTTP library's own errors through
            cause = " ".join(str(error).split())[:300]
            raise SourceError(
                f"Cannot get {what} of '{self._id}' from {self._api.endpoint}: {cause} "
                "A private dataset needs HF_TOKEN on the server."
            ) from error
