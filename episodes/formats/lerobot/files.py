"""A LeRobot dataset's files, in a folder or on the Hugging Face Hub. Only listed names can be opened."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from episodes.formats.sources import SourceAway, SourceError, inside
from rollyard.lfs import pointer_problem

HUB = "hf://"
_READ_FOLDERS = ("meta", "data", "videos", "images")


class Folder:
    """`names` are relative, with forward slashes. A HubRepository has the same attributes."""

    revision = ""

    def __init__(self, root: Path) -> None:
        self._root, self.names, self.remote_sizes = root, set[str](), dict[str, int]()
        for folder, inner, names in os.walk(root):
            inner[:] = [name for name in inner if not name.startswith(".")]
            relative = Path(folder).relative_to(root)
            for link in (relative / name for name in inner if os.path.islink(Path(folder, name))):
                if link.parts[0] in _READ_FOLDERS:
                    inside(root, root / link)
            self.names.update((relative / name).as_posix() for name in names if not name.startswith("."))

    def get(self, name: str) -> Path:
        return inside(self._root, self._root / name)

    def local_files(self) -> list[Path]:
        return [self._root / name for name in sorted(self.names) if name.split("/")[0] in _READ_FOLDERS]


class HubRepository:
    """Downloads a file when it is first needed, so that a preview fetches little. All come from one commit."""

    def __init__(self, address: str, downloads: Path) -> None:
        from huggingface_hub import HfApi
        from huggingface_hub.hf_api import RepoFile

        self._id, _, revision = address.removeprefix(HUB).partition("@")
        self._api, self._downloads = HfApi(endpoint=os.environ.get("HF_ENDPOINT")), downloads
        self._fetched: dict[str, Path] = {}
        with self._fetching("the list of files"):
            self.revision = self._api.dataset_info(self._id, revision=revision or None, timeout=30).sha or revision
            # The files that dataset_info lists are incomplete in a large repository.
            tree = self._api.list_repo_tree(self._id, recursive=True, revision=self.revision, repo_type="dataset")
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
        self.names = {name for name in sizes if not {"", ".."} & set(name.split("/"))}
        self.remote_sizes = {name: sizes[name] for name in self.names if name.split("/")[0] in _READ_FOLDERS}

    def get(self, name: str) -> Path:
        if name not in self._fetched:
            with self._fetching(name):
                path = self._api.hf_hub_download(
                    self._id, name, repo_type="dataset", revision=self.revision, cache_dir=self._downloads
                )
            if problem := pointer_problem(Path(path), name):
                raise SourceError(f"{problem} Its owner pushed it to the Hub without Git LFS.")
            self._fetched[name] = Path(path)
        return self._fetched[name]

    def local_files(self) -> list[Path]:
        return []

    @contextmanager
    def _fetching(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the Hub's client lets its HTTP library's own errors through
            cause = " ".join(str(error).split())[:300]
            raise SourceAway(
                f"Cannot get {what} of '{self._id}' from {self._api.endpoint}: {cause} "
                "A private dataset needs HF_TOKEN on the server."
            ) from error
