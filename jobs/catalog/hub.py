"""Tells the id of a dataset on the Hugging Face Hub from a path on the server."""

import os
import re

from episodes.formats.names import FILE_FORMATS

_HUB_ID = re.compile(
    r"(?P<named>hf://(datasets/)?|https://huggingface\.co/datasets/)?(?P<id>\w[\w.-]*/\w[\w.-]*(@[\w.-]+)?)/?", re.ASCII
)
_FILE_ENDINGS = (*FILE_FORMATS, ".zarr", ".zip", ".json", ".parquet")


def hub_id(text: str) -> str | None:
    """Returns None if the text names a path on the server."""
    path, hub = os.path.abspath(os.path.expanduser(text)), _HUB_ID.fullmatch(text)
    if not hub or os.path.exists(path):
        return None
    looks_like_path = os.path.isdir(os.path.dirname(path)) or text.lower().endswith(_FILE_ENDINGS)
    return hub["id"] if hub["named"] or not looks_like_path else None
