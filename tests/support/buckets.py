"""A bucket in this process's memory."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import boto3

from jobs.storage import _open


class Objects(dict):
    """Stands in for boto3's client: key → bytes. Like SeaweedFS, it goes on listing a folder that is empty."""

    deleted = ()

    def get_paginator(self, _):
        return SimpleNamespace(paginate=self.pages)

    def pages(self, Bucket, Prefix, **_):
        keys = sorted(key for key in list(self) if key.startswith(Prefix))
        ever = [key.removeprefix(Prefix) for key in (*keys, *self.deleted) if key.startswith(Prefix)]
        folders = {key.partition("/")[0] for key in ever if "/" in key}
        yield {
            "Contents": [{"Key": key, "Size": 1} for key in keys],
            "CommonPrefixes": [{"Prefix": f"{Prefix}{name}/"} for name in folders],
        }

    def copy(self, original, bucket, key):
        self[key] = self[original["Key"]]

    def delete_object(self, Bucket, Key):
        self.pop(Key, None)
        self.deleted += (Key,)

    def upload_file(self, file, bucket, key):
        self[key] = Path(file).read_bytes()

    def download_file(self, bucket, key, file):
        Path(file).write_bytes(self[key])


def use_a_bucket(settings, monkeypatch, tmp_path):
    held, settings.STORAGE_URL = Objects(), "s3://lab"
    monkeypatch.setattr(boto3, "client", lambda *_, **__: held)
    monkeypatch.setattr("jobs.storage._open", cache(_open.__wrapped__))  # so that it gets this client
    settings.ROLLYARD_HOME = tmp_path
    return held
