"""Reads vectors, texts and frames from HDF5 datasets, whichever way they are stored."""

import base64
import math
from collections.abc import Callable, Iterator
from io import BytesIO

import h5py
import numpy as np
from PIL import Image

from episodes.formats import arrays
from episodes.formats.sources import Frames, Key, Pictures, as_text

_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")
_BASE64_SIGNATURES = (b"/9j/", b"iVBORw0K")  # strings of variable length cannot hold the NULs of a picture
_SMALLEST_PICTURE_BYTES = 64
_PEEKED_ROWS = 32  # a camera may start late
_MAX_TEXT_BYTES = 2**26


def classify(name: str, dataset: h5py.Dataset) -> Key | str:
    """The key, or why it can be none."""
    first = _first_bytes(dataset)
    if first.startswith(_SIGNATURES):
        return _classify_picture(name, first)
    if h5py.check_string_dtype(dataset.dtype):
        if "\ufffd" in as_text(first[:16]) and (arrays.other_picture(name) or _named_like_camera(name)):
            return arrays.other_picture(name) or "its rows are neither JPEG nor PNG"
        return Key("text")
    if _holds_bytes(dataset) and (dataset.ndim == 1 or _named_like_camera(name)):
        return arrays.other_picture(name) or "its rows are neither JPEG nor PNG"
    return arrays.classify(name, dataset.shape, dataset.dtype)


def is_encoded(dataset: h5py.Dataset) -> bool:
    """Of a camera: whether each row is a JPEG or PNG file."""
    return dataset.ndim < 4


def vector(dataset: h5py.Dataset, rows: range) -> np.ndarray:
    arrays.require_vector_size((len(rows), *dataset.shape[1:]))
    return _read(dataset, rows.start, rows.stop).reshape(len(rows), math.prod(dataset.shape[1:]))


def texts(dataset: h5py.Dataset, rows: range | None) -> list[str]:
    """Without `rows`, all of them."""
    if dataset.size * dataset.dtype.itemsize > _MAX_TEXT_BYTES:
        raise ValueError(f"its shape {dataset.shape} is too large for texts")
    values = dataset[()] if rows is None else dataset[rows.start : rows.stop]
    if dataset.ndim > 1:  # several wordings for each step
        values = values.reshape(len(values), math.prod(dataset.shape[1:]))[:, :1]
    return [as_text(text) for text in np.ravel(values)]


def pictures(dataset: h5py.Dataset, rows: range) -> Pictures:
    for row in rows:
        yield _row_bytes(dataset, row) or None


def frames(dataset: h5py.Dataset, rows: range, white: int) -> Frames:
    block = arrays.frames_per_read(dataset.shape, dataset.dtype, dataset.chunks[0] if dataset.chunks else 1)
    written = _written_rows(dataset)
    for start in rows[::block]:
        for row, pixels in enumerate(_read(dataset, start, min(start + block, rows.stop)), start):
            yield arrays.to_rgb(pixels, white) if written(row) else None


def some_frames(dataset: h5py.Dataset, rows: range) -> Iterator[np.ndarray]:
    """The first, the middle and the last, as stored."""
    arrays.frames_per_read(dataset.shape, dataset.dtype, 1)
    for row in {rows[0], rows[len(rows) // 2], rows[-1]} if rows else ():
        yield _read(dataset, row, row + 1)[0]


def _named_like_camera(name: str) -> bool:
    return bool({"image", "images", "img", "rgb", "color"}.intersection(arrays.words(name)))


def _classify_picture(name: str, data: bytes) -> Key | str:
    try:
        mode = Image.open(BytesIO(data), formats=["PNG", "JPEG"]).mode
    except OSError:
        if len(data) >= _SMALLEST_PICTURE_BYTES:
            return Key("camera")  # importing it names the damage
        return "its pictures are cut off at their first NUL, as happens to bytes that are stored as text"
    grey = Image.getmodebase(mode) == "L" and mode != "P"
    return (arrays.other_picture(name) or arrays.GREY) if grey else Key("camera")


def _holds_bytes(dataset: h5py.Dataset) -> bool:
    dtype, row = dataset.dtype, dataset.shape[1:]
    if dtype == np.uint8:
        return bool(row) and row[0] >= _SMALLEST_PICTURE_BYTES and row[1:] in ((), (1,))
    opaque = dtype.kind == "V" and not dtype.names and not dtype.subdtype
    of_bytes = opaque or h5py.check_string_dtype(dtype) or h5py.check_vlen_dtype(dtype) == np.uint8
    return bool(of_bytes) and bool(dataset.shape) and row in ((), (1,))


def _first_bytes(dataset: h5py.Dataset) -> bytes:
    rows = range(min(len(dataset), _PEEKED_ROWS) if _holds_bytes(dataset) else 0)
    return next(filter(None, (_row_bytes(dataset, row) for row in rows)), b"")


def _row_bytes(dataset: h5py.Dataset, row: int) -> bytes:
    """Without its padding: neither a JPEG nor a PNG ends in a zero."""
    if math.prod(dataset.shape[1:]) * dataset.dtype.itemsize > _MAX_TEXT_BYTES:
        raise ValueError(f"the rows of {dataset.name} are too large")
    values = _read(dataset, row, row + 1)
    data = (bytes(values.ravel()[0]) if values.dtype.kind == "O" else values.tobytes()).rstrip(b"\0")
    return base64.b64decode(data) if data.startswith(_BASE64_SIGNATURES) else data


def _read(dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
    if math.prod(dataset.chunks or ()) * dataset.dtype.itemsize > arrays.MAX_READ_BYTES:
        raise ValueError(f"the chunks of {dataset.name}, of shape {dataset.chunks}, are too large")
    if dataset.dtype.kind != "S":
        return dataset[start:stop]
    # In the file's own type, since converting a string that is declared NUL-terminated would end it at the first.
    values, selected = np.zeros((stop - start, *dataset.shape[1:]), dataset.dtype), dataset.id.get_space()
    selected.select_hyperslab((start, *[0] * (dataset.ndim - 1)), values.shape)
    dataset.id.read(h5py.h5s.create_simple(values.shape), selected, values, dataset.id.get_type())
    return values


def _written_rows(dataset: h5py.Dataset) -> Callable[[int], bool]:
    """HDF5 reads as zeros what was never written, such as the end of an interrupted recording."""
    if dataset.chunks is None:
        stored = bool(dataset.id.get_storage_size())
        return lambda _: stored
    starts, length = set(), dataset.chunks[0]
    dataset.id.chunk_iter(lambda chunk: starts.add(chunk.chunk_offset[0]))
    return lambda row: row - row % length in starts
