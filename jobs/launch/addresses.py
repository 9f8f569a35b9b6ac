"""Keeps credentials out of servers' addresses, which titles, boards, downloads and the API show to everybody."""

import re
from urllib.parse import parse_qsl, urlsplit

# Only whole names and endings, so that max_tokens, tokenizer and unnorm_key pass.
_CREDENTIAL = re.compile(
    r"key|sig|pass|pw|.*(token|secret|password|passwd|passphrase|passcode|pwd|credentials?|signature|jwt|bearer"
    r"|auth|authorization|(api|access|secret|private|auth|app|client|subscription)key)"
)
_ADVICE = (
    "Register a policy server with its API key, and with a key parameter if it wants the key in the address. "
    "Env and feature servers get the workers' ROLLYARD_ENV_KEY and ROLLYARD_FEATURE_KEY."
)


def credential_problem(address: str) -> str | None:
    try:
        parts = urlsplit(address)
    except ValueError as error:
        return f"{error}."
    if "@" in parts.netloc:
        return f"Leave credentials out of the address: every member can read it. {_ADVICE}"
    for name, _ in parse_qsl(f"{parts.query}&{parts.fragment}".replace(";", "&")):
        if _CREDENTIAL.fullmatch(re.sub(r"[^a-z]", "", name.lower())):
            return f"Leave credentials such as '{name}' out of the address: every member can read it. {_ADVICE}"
    return None
