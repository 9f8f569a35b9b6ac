"""Lets the client upload to this process's own database, over a link that a test can cut."""

import io
import zipfile
from urllib.parse import urlsplit

import requests
from django.test import Client

from jobs.models import Run
from rollyard.dashboard import Dashboard
from webapp.access import member_named
from webapp.models import ApiToken


class Link:
    """Stands in for `requests.request`. `before` and `after` are called with each request, and may raise."""

    def __init__(self):
        self.sent, self.before, self.after = [], None, None

    def __call__(self, method, url, auth, data=None, headers=None, params=None, **_):
        request = requests.Request(method, url, headers, data=data, params=params, auth=auth).prepare()
        if self.before:
            self.before(request)
        self.sent.append(request)
        assert urlsplit(url).hostname == "localhost"
        headers = {"Authorization": request.headers["Authorization"]}
        content_type = request.headers.get("Content-Type", "text/plain")
        answer = Client().generic(method, request.path_url, request.body or b"", content_type, headers=headers)
        reply = requests.Response()
        reply.status_code, reply.raw, reply.request = answer.status_code, io.BytesIO(answer.getvalue()), request
        reply.headers.update(answer.headers)
        if self.after:
            self.after(request)
        return reply

    @property
    def parts(self):
        return [request.body for request in self.sent if request.method == "PUT"]


def cut_at(ending, count=1):
    """Cuts the link at that many requests whose path has this in it, once."""
    seen = []

    def cut(request):
        if ending in request.path_url:
            seen.append(request)
            if len(seen) == count:
                raise requests.ConnectionError("the link was cut")

    return cut


def signed_in(name, **limits):
    return Dashboard("http://localhost", ApiToken.issue(member_named(name), **limits))


def training_of(owner, name="gru"):
    return Run.objects.create(kind="train", title=name, params={"name": name}, owner=member_named(owner))


def weights_in(download):
    """The uploaded files in a checkpoint's zip."""
    with zipfile.ZipFile(io.BytesIO(download)) as archive:
        return {
            name.partition("/weights/")[2]: archive.read(name) for name in archive.namelist() if "/weights/" in name
        }


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder
