"""Takes secrets out of commands, addresses and diffs, before they leave the machine."""

import os
import re
from collections.abc import Sequence

HIDDEN = "***"

_SECRET_ANYWHERE = {"secret", "password", "passwd", "passphrase"}
_SECRET_ENDING = re.compile(
    r"(secret|password|passwd|passphrase|passcode|credentials?|jwt|bearer|authorization|cookie|webhook"
    r"|(api|access|secret|private|auth|hf|hub|gh|github|wandb)(key|token)s?)$|^(auth|oauth|pat|pw|pwd|dsn)$"
)
# A token, key or pass is a secret, unless the word before it shows that it is a model's or a dictionary's.
_HARMLESS_BEFORE = {
    "token": "action act begin bos class cls end eos first image img last mask next null pad padding patch per query "
    "readout register sep special start state stop task text time unk video vision",
    "key": "act action actions batch cam camera column cond data dataset demo depth dict done env feature filter goal "
    "group image images img index info input instruction label lang language loss mask metric monitor norm obs "
    "observation output pixel pixels primary prng prompt proprio random reward rgb rng score seed sort split state "
    "stats step success target task text unnorm value video weight wrist",
    "pass": "backward band first forward high last low multi one second single two",
}
_NEVER_FIRST = {"max", "min", "n", "no", "num"}
_NEVER_LAST = {"dir", "env", "file", "length", "name", "path", "stdin"}  # these say where a secret is
_SECRET_IN_ADDRESSES = re.compile(r"(.*-)?(sig|signature)|code", re.IGNORECASE)
_NO_SECRETS = {"", "true", "false", "none", "null"}
_SHORTEST_VARIABLE = 6  # a shorter value would be found in ordinary words

_KNOWN_SHAPES = re.compile(
    r"(?<![A-Za-z0-9])(?:ry_[\w-]{43}|hf_[A-Za-z0-9]{20,}|gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}"
    r"|glpat-[\w-]{20,}|sk-[\w-]{20,}|xox[a-z]-[\w-]{10,}|(?:AKIA|ASIA)[A-Z0-9]{16}|AIza[\w-]{35}|pypi-[\w-]{50,}"
    r"|wandb_v1_\w{20,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=discord\.com/api/webhooks/)[\w/-]+"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[\s\S]*?(?:-----END [A-Z ]*PRIVATE KEY-----|\Z)",
    re.ASCII,
)
# A name alone may be a token, except over SSH. A password may hold a slash, but a port is followed by one.
_SIGN_IN = re.compile(r"(?<=://)(?:[^\s/:@]*:(?!\d+/)[^\s@]*@(?:[^\s/@]*@)*|(?<!ssh://)(?:[^\s/@]+@)+)")
_QUERY = re.compile(r"(?<=[?&;#])(?P<name>[\w.-]+)=(?P<value>[^\s&;#'\"]+)")
_AUTHORIZATION = re.compile(r"\b(Bearer|(?i:authorization): *(?:Basic|[Tt]oken|Api-Key)) +[^\s'\"]+")
# name=value, name: value, "name": "value" or --name value. It looks ahead, since a value may hold another pair.
_NAMED = re.compile(
    r"""(?<![\w.-])(?=(?P<name>[\w.-]+)(?P<gap>["']?\]? ?[=:] ?| +)(?P<value>"[^"\n]*"|'[^'\n]*'|[^\s"'&]{1,4096}))"""
)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"([+~]*[\w.-]+)=(.*)", re.DOTALL)


def is_secret_name(name: str) -> bool:
    """True for `--token`, `wandb.key` and `hfApiKey`, but not for `max_tokens`, `eos_token` or `unnorm_key`."""
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    if not words or words[0] in _NEVER_FIRST or words[-1] in _NEVER_LAST:
        return False
    if _SECRET_ANYWHERE.intersection(words) or _SECRET_ENDING.search(words[-1]):
        return True
    before = words[-2] if len(words) > 1 else ""
    if words[-1] in ("keys", "tokens"):  # which are mostly a dictionary's or a model's
        return bool(_SECRET_ENDING.fullmatch(before + words[-1]))
    return words[-1] in _HARMLESS_BEFORE and before not in _HARMLESS_BEFORE[words[-1]].split()


def scrub_command(arguments: Sequence[str]) -> list[str]:
    scrubbed = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        if _FLAG.fullmatch(before) and not argument.startswith("--") and _is_secret(before, argument):
            scrubbed.append(HIDDEN)
        elif (setting := _SETTING.fullmatch(argument)) and _is_secret(*setting.groups()):
            scrubbed.append(f"{setting[1]}={HIDDEN}")
        else:
            scrubbed.append(scrub(argument))
    return scrubbed


def scrub(text: str) -> str:
    """Hides well-known tokens, credentials in addresses, values with a secret's name, and secret variables' values."""
    for value in _secret_variables():
        text = text.replace(value, HIDDEN)
    text = _SIGN_IN.sub(f"{HIDDEN}@", _KNOWN_SHAPES.sub(HIDDEN, text))
    text = _AUTHORIZATION.sub(rf"\1 {HIDDEN}", _QUERY.sub(_scrubbed_query, text))
    kept, end = [], 0
    for match in _NAMED.finditer(text):
        if match.start() >= end and _holds_secret(match):
            quote = match["value"][0] if match["value"][0] in "\"'" else ""
            kept += [text[end : match.start("value")], quote, HIDDEN, quote]
            end = match.end("value")
    return "".join(kept) + text[end:]


def _holds_secret(pair: re.Match[str]) -> bool:
    name, gap, value = pair.group("name", "gap", "value")
    if gap.isspace():
        named = name.startswith("--") and not value.startswith("--")
    else:  # `key = split(rng)` is code, and `host:port` is no pair
        named = value[0] in "\"'" or gap == "=" or (gap.endswith(": ") and name.lower() != "authorization")
    return named and _is_secret(name, value.strip("\"'"))


def _is_secret(name: str, value: str) -> bool:
    return value.lower() not in _NO_SECRETS and is_secret_name(name)


def _scrubbed_query(pair: re.Match[str]) -> str:
    secret = _SECRET_IN_ADDRESSES.fullmatch(pair["name"]) or is_secret_name(pair["name"])
    return f"{pair['name']}={HIDDEN}" if secret else pair[0]


def _secret_variables() -> list[str]:
    """Their values, the longest first, since one may hold another."""
    variables = dict(os.environ)
    variables.pop("PWD", None)  # the working directory, and no password
    values = [value.strip() for name, value in variables.items() if is_secret_name(name)]
    return sorted((value for value in values if len(value) >= _SHORTEST_VARIABLE), key=len, reverse=True)
