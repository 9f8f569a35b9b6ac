"""Imported first by every script that runs in a peer's virtualenv: Python code there can reach no host."""

import sys


def _refuse(event, arguments):
    # A connection's address is a tuple for a host, and text for a Unix socket, which multiprocessing uses.
    if event == "socket.getaddrinfo" or (event == "socket.connect" and isinstance(arguments[1], tuple)):
        raise RuntimeError(f"A peer tried to use the network: {event} {arguments}")


sys.addaudithook(_refuse)
