"""A `sitecustomize` for peers that serve: Python code there can reach no host but this one."""

import sys

_LOOPBACK = {"127.0.0.1", "::1", "localhost", None}


def _refuse(event, arguments):
    is_host = event == "socket.connect" and isinstance(arguments[1], tuple)  # a Unix socket's address is text
    host = arguments[1][0] if is_host else arguments[0] if event == "socket.getaddrinfo" else None
    if host not in _LOOPBACK:
        raise RuntimeError(f"A peer tried to use the network: {event} {arguments}")


sys.addaudithook(_refuse)
