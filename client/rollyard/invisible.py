"""The no-break spaces and invisible characters that come with text copied from a web page, a chat or a PDF."""

import re
import unicodedata

# Both are the inside of a regular expression's [].
SPACES = "\xa0\u1680\u2000-\u200a\u202f\u205f\u3000"
INVISIBLE = f"{SPACES}\xad\u200b-\u200f\u202a-\u202e\u2060-\u2064\u2066-\u2069\ufeff"

_QUOTED_OR_INVISIBLE = re.compile(
    r'"""(?:\\.|[^\\])*?"{3,5}' + r"|'''.*?'{3,5}" + r'|"(?:\\.|[^"\\\n])*"' + r"|'[^'\n]*'|#[^\n]*"
    rf"|(?P<invisible>[{INVISIBLE}])",
    re.DOTALL,
)


def plain(text: str) -> str:
    """With plain spaces, and without the characters that have no width."""
    return re.sub(f"[{INVISIBLE}]", "", re.sub(f"[{SPACES}]", " ", text))


def plain_outside_quotes(text: str) -> str:
    """For TOML and JSON, where they can mean nothing outside a string."""
    return _QUOTED_OR_INVISIBLE.sub(lambda found: plain(found[0]) if found["invisible"] else found[0], text)


def stripped(text: str) -> str:
    return re.sub(rf"\A[{INVISIBLE}]+|(?<![{INVISIBLE}])[{INVISIBLE}]+\Z", "", text)


def first_in(text: str) -> str | None:
    """Such as `the character U+00A0 (no-break space)`."""
    found = re.search(f"[{INVISIBLE}]", text)
    return f"the character U+{ord(found[0]):04X} ({unicodedata.name(found[0]).lower()})" if found else None
