"""The header that carries the API key of a policy, env or feature server."""

import ipaddress
import secrets

HEADER, SCHEME = "Authorization", "Api-Key "
ADVICE = f"Send the header {HEADER}: {SCHEME}KEY."


def has_key(authorization: str, api_key: str | None) -> bool:
    return not api_key or secrets.compare_digest(authorization.encode(errors="replace"), (SCHEME + api_key).encode())


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
