"""The limits that the client and the server both hold a logged training to."""

MAX_METRICS = 2000  # names in one run
MAX_METRIC_NAME = 100  # characters
MAX_STEP = 2**53 - 1  # the largest that a browser draws exactly
MAX_ERROR = 20_000  # characters of a traceback
MAX_WARNING = 1000  # characters


def storable(text: str, length: int) -> str:
    """Without the characters that a database refuses. Too long a text keeps both its ends."""
    text = text.encode(errors="replace").decode().replace("\0", "")
    half = length // 2 - 2
    return text if len(text) <= length else f"{text[:half]} … {text[-half:]}"
