"""An S3 bucket, and this host's copies of what it has read. Endpoint and keys come from the AWS_* variables."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from django.conf import settings
from filelock import FileLock

from jobs.errors import StorageLost
from jobs.storage.base import Storage

_FILES_AT_ONCE = 8
_IN_USE_SECONDS = 3600  # a copy that was opened this lately may still be read


class BucketStorage(Storage):
    has_host_files = True

    def __init__(self, root: Path, url: str, copies: Path) -> None:
        super().__init__(root)
        self._url, self._copies = url, copies
        self._name, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        config = Config(
            connect_timeout=5,
            read_timeout=30,
            retries={"mode": "standard", "max_attempts": 4},
            max_pool_connections=10 * _FILES_AT_ONCE,
            # Many S3-compatible servers do not know the newer checksums.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._explained():
            self._client = boto3.client("s3", config=config)

    def address(self, path: str) -> str:
        return f"{self._url}/{path}"

    def put_folder(self, folder: Path, path: str) -> None:
        self._upload(folder, path)
        shutil.rmtree(folder)

    def publish(self, path: str) -> None:
        self._upload(self.working_path(path), path)

    def _upload(self, source: Path, path: str) -> None:
        def one(file: Path) -> None:
            self._client.upload_file(str(file), self._name, f"{self._prefix}{path / file.relative_to(source)}")

        self._each(one, [file for file in (source, *source.rglob("*")) if file.is_file()])

    def local_path(self, path: str) -> Path:
        return self._copy(path, lambda: self._keys(f"{path}/")) if path else self.root

    def local_file(self, path: str) -> Path:
        return self._copy(path, lambda: [key for key in self._keys(path) if key == path])

    def present_files_in(self, path: str) -> Iterator[tuple[str, Path]]:
        yield from super().present_files_in(path)
        for key in sorted(self._keys(f"{path}/")):
            yield key.removeprefix(f"{path}/"), self.local_file(key)

    def folders_in(self, path: str) -> list[str]:
        return sorted({*super().folders_in(path), *self.shared_folders_in(path)})

    def shared_folders_in(self, path: str) -> list[str]:
        listed = self._list(f"{path}/", "CommonPrefixes", Delimiter="/")
        return [PurePosixPath(each["Prefix"]).name for each in listed]

    def is_shared(self, path: str) -> bool:
        """Some servers go on listing a folder whose last file has gone."""
        return next(self._files(f"{path}/", page_size=10), None) is not None

    def size_of(self, path: str) -> int:
        return super().size_of(path) + sum(size for _, size in self._files(f"{path}/"))

    def move_folder(self, source: str, target: str) -> None:
        """Nothing is deleted until all is copied, and then only what was copied."""

        def copy(key: str) -> None:
            original = {"Bucket": self._name, "Key": self._prefix + key}
            self._client.copy(original, self._name, f"{self._prefix}{target}{key.removeprefix(source)}")

        self._each(copy, keys := self._keys(f"{source}/"))
        self._delete(keys)
        super().move_folder(source, target)

    def delete_folder(self, path: str) -> None:
        self._delete(self._keys(f"{path}/") if path else [])
        super().delete_folder(path)

    def trim_copies(self) -> None:
        """Deletes the copies that have gone unused for longest, until the rest fit."""
        held = []
        for entry in self._copies.glob("*"):
            with suppress(FileNotFoundError):  # another process has just finished or trimmed it
                held.append((entry.stat().st_mtime, sum(file.stat().st_size for file in entry.rglob("*")), entry))
        total = sum(size for _, size, _ in held)
        for used, size, entry in sorted(held):
            if total > settings.CACHE_LIMIT_BYTES and used < time.time() - _IN_USE_SECONDS:
                with tempfile.TemporaryDirectory(dir=self._copies) as bin_, suppress(FileNotFoundError):
                    entry.rename(Path(bin_) / "copy")  # at once, so that nobody finds half of it
                total -= size

    def _copy(self, path: str, find_keys: Callable[[], list[str]]) -> Path:
        """Downloads a local copy, which appears whole or not at all. If nothing is stored there, nothing appears."""
        entry = self._copies / hashlib.sha256(path.encode()).hexdigest()[:32]
        if not entry.exists():
            # The slots of a host often want one checkpoint at the same moment. The names of the locks are bounded.
            with FileLock(self._copies.with_name("locks") / f"copy-{entry.name[:3]}.lock"):
                if not entry.exists() and (keys := find_keys()):
                    self._download(keys, entry)
        with suppress(FileNotFoundError):
            os.utime(entry)
        return entry / path

    def _download(self, keys: list[str], entry: Path) -> None:
        self._copies.mkdir(parents=True, exist_ok=True)
        arriving = Path(tempfile.mkdtemp(dir=self._copies))

        def one(key: str) -> None:
            if ".." in PurePosixPath(key).parts:
                raise StorageLost(f"{self._url} holds the key {key}, which leads out of its folder")
            (arriving / key).parent.mkdir(parents=True, exist_ok=True)
            self._client.download_file(self._name, self._prefix + key, str(arriving / key))

        try:
            self._each(one, keys)
            arriving.rename(entry)
        except OSError:
            if not entry.exists():  # else another host with this home was quicker, where locks are local to a host
                raise
        finally:
            shutil.rmtree(arriving, ignore_errors=True)

    def _delete(self, keys: list[str]) -> None:
        self._each(lambda key: self._client.delete_object(Bucket=self._name, Key=self._prefix + key), keys)

    def _keys(self, beginning: str) -> list[str]:
        return [key for key, _ in self._files(beginning)]

    def _files(self, beginning: str, page_size: int = 1000) -> Iterator[tuple[str, int]]:
        """Yields the key and the bytes of each file."""
        for each in self._list(beginning, "Contents", PaginationConfig={"PageSize": page_size}):
            if not each["Key"].endswith("/"):
                yield each["Key"].removeprefix(self._prefix), each["Size"]

    def _list(self, beginning: str, section: str, **options: object) -> Iterator[dict[str, Any]]:
        paginator = self._client.get_paginator("list_objects_v2")
        with self._explained():
            for page in paginator.paginate(Bucket=self._name, Prefix=self._prefix + beginning, **options):
                yield from page.get(section, ())

    def _each(self, work: Callable[..., object], items: Iterable[object]) -> None:
        with self._explained(), ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            list(pool.map(work, items))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise StorageLost(f"The storage at {self._url} failed: {error}") from error
