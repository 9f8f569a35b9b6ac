"""Real servers and processes for the tests to use."""

import asyncio
import json
import re
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import numpy as np
import psutil
from django.db import connection
from openpi_client import msgpack_numpy
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from jobs.launch.launching import launch
from jobs.models import Run
from jobs.queue import scheduling
from jobs.worker.supervisor import supervise
from policies.chunking import Schedule
from policies.serving.layouts import LAYOUTS
from policies.serving.remote import Endpoint, RemotePolicy
from tests import ROOT

MANAGE = [sys.executable, str(ROOT / "manage.py")]


def rollyard(*arguments, env=None):
    return subprocess.run([*MANAGE, *arguments], env=env, capture_output=True, text=True, timeout=300, check=False)


def work(run):
    """Does a run's work as a worker would, in a real subprocess."""
    supervise(run.pk, stopping=threading.Event())
    return Run.objects.get(pk=run.pk)


def next_run(worker, excluding=()):
    return found[0] if (found := scheduling.next_for(worker, excluding)) else None


def run_now(kind, **params):
    return work(launch(kind, params, inline=True))


@contextmanager
def workers(run, count=1):
    def one():
        try:
            while run.hosts > 1 and not stopping.is_set() and Run.objects.get(pk=run.pk).active:
                supervise(run.pk, stopping=stopping)  # it takes a rank for one attempt only
                time.sleep(0.1)
            supervise(run.pk, stopping=stopping)
        finally:
            connection.close()

    stopping = threading.Event()
    with ThreadPoolExecutor(count) as pool:
        futures = [pool.submit(one) for _ in range(count)]
        try:
            yield stopping
            for future in futures:
                future.result(400)
        finally:
            stopping.set()
    run.refresh_from_db()


def run_processes():
    """The runs' own processes, then their servers."""
    runners = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if "jobs.worker.runner" in child.cmdline():
                runners.append(child)
    return [*runners, *(server for runner in runners for server in runner.children(recursive=True))]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def command_of(process):
    """Empty for one that has ended since it was listed."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def alive(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if running(process)]


@contextmanager
def closed_port():
    """A loopback port that is ours and refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def remote(url, *, layout="rollyard", protocol="openpi", timeout=120, api_key="", **schedule):
    return RemotePolicy(Endpoint(url, protocol, LAYOUTS[layout], api_key=api_key), Schedule(**schedule), timeout)


def constant(action, horizon=8):
    return lambda request: {"actions": np.tile(np.float32(action), (horizon, 1))}


@contextmanager
def external_server(answer):
    """A server shaped like OpenPI's: its encoder, default pings, and inference that blocks the event loop.

    Yields its address and the requests that it gets. An answer that is text or bytes is sent as it is.
    """
    requests, ready, loop = [], threading.Event(), asyncio.new_event_loop()
    stop, address = loop.create_future(), []

    async def talk(connection):
        try:
            await connection.send(msgpack_numpy.packb({}))
            async for frame in connection:
                requests.append(msgpack_numpy.unpackb(frame))
                if (reply := answer(requests[-1])) is not None:
                    await connection.send(reply if isinstance(reply, str | bytes) else msgpack_numpy.packb(reply))
        except ConnectionClosed:
            return

    async def main():
        async with serve(talk, "127.0.0.1", 0, compression=None, max_size=None) as server:
            address.append(f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}")
            ready.set()
            await stop

    thread = threading.Thread(target=loop.run_until_complete, args=(main(),), daemon=True)
    thread.start()
    ready.wait()
    try:
        yield address[0], requests
    finally:
        loop.call_soon_threadsafe(stop.set_result, None)
        thread.join()
        loop.close()


@contextmanager
def serving(*arguments, env=None):
    """Runs a `serve_*` command, and yields its port."""
    with subprocess.Popen([*MANAGE, *arguments, "--port", "0"], env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int(process.stdout.readline().rsplit(":", 1)[1])
        finally:
            process.terminate()


class Site:
    """`rollyard up` in a home of its own, driven from outside through its API."""

    def __init__(self, env, *arguments):
        self.env, self.output = env, ""
        command = [*MANAGE, "up", "--port", "0", *arguments]
        self.process = subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
        while "Ctrl-C" not in self.output:
            line = self.process.stdout.readline()
            assert line, f"rollyard up ended: {self.output}"
            self.output += line
        self.link, self.url = re.search(r"((http://[\d.:]+)/sign-in/\S+)", self.output).groups()
        self.token = rollyard("token", "tester", env=env).stdout.strip()

    def fetch(self, path, body=None):
        headers = {"Authorization": f"Bearer {self.token}", "Content-Type": "application/json"}
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(self.url + path, data, headers), timeout=60) as response:
            return response.read()

    def api(self, path, body=None):
        return json.loads(self.fetch(f"/api/v1/{path}", body))

    def launch(self, kind, **params):
        return self.api("runs", {"kind": kind, "params": params})["id"]

    def ended(self, run_id, seconds=400):
        def result():
            time.sleep(0.3)
            run = self.api(f"runs/{run_id}")
            return run["status"] not in ("queued", "running") and run

        return wait_until(result, seconds)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGINT)
        self.process.communicate(timeout=60)
