"""The real web server, with clients that stall, send too much, or lie about who they are."""

import io
import os
import re
import socket
import zipfile
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

import psutil
import pytest
from django.db import connection

from jobs.models import Episode
from jobs.storage import storage
from tests.support import synthetic
from tests.support.helpers import command_of, rollyard, serving, wait_until
from webapp.access import member_named
from webapp.models import ApiToken, SignInAttempt

VIDEO = bytes(range(256)) * 2**15  # 8 MB, which is more than the kernel buffers
HUGE = 10**10


def signed_in(name, role=None):
    return {"Authorization": f"Bearer {ApiToken.issue(member_named(name, role))}"}


def ask(port, path, headers=None, body=None, sender="127.0.0.1"):
    with closing(HTTPConnection("127.0.0.1", port, timeout=20, source_address=(sender, 0))) as client:
        client.request("GET" if body is None else "POST", path, body, headers or {})
        reply = client.getresponse()
        return reply.status, reply.read(), reply.headers


def head(method, path, headers):
    lines = [f"{method} {path} HTTP/1.1", "Host: 127.0.0.1", *(f"{name}: {text}" for name, text in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


@contextmanager
def stalled(port, sent):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)  # keeps the sender's kernel buffer small too
        client.settimeout(20)
        client.connect(("127.0.0.1", port))
        client.sendall(sent)
        yield client


@pytest.mark.postgresql
def test_any_number_of_stalled_downloads_and_uploads_leaves_the_site_up_and_small(home):
    run, ada = synthetic.evaluation("zero", "S" * 120), signed_in("ada")
    first, last = run.episodes.earliest("index"), run.episodes.latest("index")
    for episode in (first, last):
        Episode.objects.filter(pk=episode.pk).update(cameras=["front"])
        (video := storage().working_path(episode.path) / "videos/front.mp4").parent.mkdir(parents=True)
        video.write_bytes(VIDEO)
    archive = f"/runs/{run.pk}/download"
    downloads = [
        head("GET", archive, ada),
        head("GET", f"/episodes/{first.pk}/videos/front.mp4", ada),
        head("GET", "/static/plotly/plotly.min.js", {"Range": "bytes=1-"}),
        head("GET", "/static/plotly/plotly.min.js", {}) * 3,  # without waiting for the answers
    ]
    uploads = [head("POST", "/launch/import/", ada | {"Content-Length": 2**20}) + b"begun", b"GET /heal"]
    with serving("web") as port, ExitStack() as clients:
        (web,) = [each for each in psutil.Process().children() if "web" in command_of(each)]
        assert ask(port, archive, ada)[0] == 200
        memory, threads = web.memory_info().rss, web.num_threads()
        for request in downloads * 40:
            assert clients.enter_context(stalled(port, request)).recv(10) == b"HTTP/1.1 2"
        for request in uploads * 300:
            clients.enter_context(stalled(port, request))
        assert (ask(port, "/healthz")[0], ask(port, f"/runs/{run.pk}/", ada)[0]) == (200, 200)
        with zipfile.ZipFile(io.BytesIO(ask(port, archive, ada)[1])) as whole:
            assert [whole.read(name) == VIDEO for name in whole.namelist() if name.endswith(".mp4")] == [True, True]
            assert len(whole.read("manifest.csv").splitlines()) == 121
        assert web.memory_info().rss - memory < 60 * 2**20
        assert web.num_threads() <= threads + 130 and web.num_fds() < 800
        if connection.vendor == "postgresql":
            with connection.cursor() as cursor:
                cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
                assert cursor.fetchone()[0] <= 3
        clients.close()
        wait_until(lambda: web.num_threads() <= threads, 20)


def test_only_a_member_on_the_import_page_may_send_a_large_body(home):
    ada, viewer = signed_in("ada"), signed_in("vic", "viewer")
    with serving("web") as port:
        for path, who in [
            ("/launch/import/", {}),
            ("/launch/import/", {"Authorization": "Bearer guess"}),
            ("/launch/import/", viewer),
            ("/sign-in/", {}),
            ("/api/v1/runs", ada),
        ]:
            with stalled(port, head("POST", path, who | {"Content-Length": HUGE})) as client:
                assert client.recv(12) == b"HTTP/1.1 413"
        unannounced = head("POST", "/launch/import/", {"Transfer-Encoding": "chunked"})
        with stalled(port, unannounced) as client, pytest.raises(ConnectionError):
            client.sendall((b"100000\r\n" + bytes(2**20) + b"\r\n") * 64)
        content = os.urandom(5 * 2**20)
        form = b'--edge\r\nContent-Disposition: form-data; name="file"; filename="a.hdf5"\r\n\r\n%b\r\n--edge--\r\n'
        sent = ada | {"Content-Type": "multipart/form-data; boundary=edge"}
        assert ask(port, "/launch/import/", sent, form % content)[0] == 302
    assert [file.read_bytes() == content for file in storage().working_path("uploads").glob("*/a.hdf5")] == [True]


def test_forwarded_headers_count_only_from_listed_proxies(home):
    """Every 127.x.y.z is this machine, so it can act as a proxy and a stranger."""
    behind_tls = os.environ | {"ROLLYARD_URL": "https://127.0.0.1"}
    secure = {"X-Forwarded-Proto": "https"}
    with serving("web", env=behind_tls) as port:
        assert [ask(port, "/sign-in/", secure, sender=each)[0] for each in ("127.0.0.1", "127.0.0.2")] == [200, 301]
    with serving("web", env=behind_tls | {"ROLLYARD_TRUSTED_PROXIES": "127.0.0.2, 127.0.1.0/24"}) as port:
        assert ask(port, "/sign-in/", secure)[0] == 301
        _, page, headers = ask(port, "/sign-in/", secure, sender="127.0.0.2")
        token = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', page.decode())[1]
        sent = secure | {
            "Cookie": headers["Set-Cookie"].partition(";")[0],
            "Origin": "https://127.0.0.1",
            "Content-Type": "application/x-www-form-urlencoded",
            "X-Forwarded-For": "127.9.9.9, 127.0.0.7:5000, 127.0.1.5",  # a lie, the client, and the first proxy
        }
        form = urlencode({"csrfmiddlewaretoken": token, "username": "ada", "password": "wrong"})
        ask(port, "/sign-in/", sent, form, sender="127.0.0.2")
    assert SignInAttempt.objects.get().address == "127.0.0.7"
    refused = rollyard("web", "--port", "0", env=os.environ | {"ROLLYARD_TRUSTED_PROXIES": "*"})
    assert "ROLLYARD_TRUSTED_PROXIES should list addresses" in refused.stderr
