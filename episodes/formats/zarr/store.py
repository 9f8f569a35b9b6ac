"""Opens the arrays of an untrusted Zarr store. Their metadata is checked before the library sees any of it."""

import math
import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from zarr.storage import LocalStore, StorePath

from episodes.formats import arrays
from episodes.formats.sources import inside, read_json, reading
from episodes.formats.zarr.expansion import expands_past

METADATA_FILES = ("zarr.json", ".zarray")  # of versions 3 and 2

# Other codecs can build Python objects, and pickle runs code.
_BYTE_CODECS = ("blosc", "zstd", "lz4", "gzip", "zlib", "bz2", "lzma", "shuffle", "crc32c", "bytes", "transpose")
_PICTURE_CODECS = ("imagecodecs_jpegxl", "imagecodecs_jpeg2k")  # UMI's and Diffusion Policy's, in version 2
_TEXT_CODECS = ("vlen-utf8", "vlen-bytes")  # such an array is left out, undecoded
_SHARDING = "sharding_indexed"
_NUMBERS = {np.dtype(code).name for code in "?bhiqBHIQefd"}
_MAX_CHUNKS_PER_READ = 2**20


class _PictureCodec(numcodecs.abc.Codec):
    """Takes none of the stored settings, which only an encoder needs, and decodes no more than a chunk holds."""

    codec_id = "rollyard_picture"

    def __init__(self, kind: str, shape: list[int], dtype: str) -> None:
        self.kind, self.shape, self.dtype = kind, shape, dtype

    def encode(self, buf: Any) -> Any:
        raise TypeError("a source is only read")

    def decode(self, buf: Any, out: Any = None) -> np.ndarray:
        import imagecodecs  # large, and only these stores need it

        decode = imagecodecs.jpegxl_decode if self.kind == "imagecodecs_jpegxl" else imagecodecs.jpeg2k_decode
        return decode(bytes(buf), out=np.empty([side for side in self.shape if side > 1], self.dtype))


numcodecs.register_codec(_PictureCodec)


class ZarrArray:
    def __init__(self, root: Path, folder: Path, metadata: dict[str, Any]) -> None:
        self._root, self._folder, self._metadata = root, folder, metadata
        self._measured: set[tuple[int, ...]] = set()  # chunks; many episodes may share one
        self.lossy = False
        compressor = metadata.get("compressor") or {}
        if compressor.get("id") in _PICTURE_CODECS:
            self.lossy = not compressor.get("lossless")
            settings = {"kind": compressor["id"], "shape": metadata["chunks"], "dtype": metadata["dtype"]}
            metadata = metadata | {"compressor": {"id": _PictureCodec.codec_id, **settings}}
        self._array = zarr.Array.from_dict(StorePath(LocalStore(folder, read_only=True)), metadata)
        self.shape, self.dtype = self._array.shape, self._array.dtype
        self.file_shape = self._array.shards or self._array.chunks  # of what one file holds
        self._file_bytes = math.prod(self.file_shape) * self.dtype.itemsize
        if self._file_bytes > arrays.MAX_READ_BYTES or not all(self.file_shape):
            limit = arrays.MAX_READ_BYTES >> 20
            raise ValueError(f"its chunks have the shape {self.file_shape}, and must hold from 1 byte to {limit} MB")

    def read(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and for each whether it is stored. Zarr fills in what is not, such as a lost chunk."""
        length = self.file_shape[0]
        files = range(start // length, math.ceil(stop / length))
        across = [range(math.ceil(size / side)) for size, side in zip(self.shape[1:], self.file_shape[1:], strict=True)]
        if len(files) * math.prod(map(len, across)) > _MAX_CHUNKS_PER_READ:
            raise ValueError(f"its chunks, of shape {self.file_shape}, are too many")
        # Version 3 leaves out, as a rule, a chunk that holds only the fill value, such as a black corner.
        enough = any if self._array.metadata.zarr_format == 3 else all
        there = {row: enough([self._is_stored((row, *rest)) for rest in product(*across)]) for row in files}
        values = np.asarray(self._array[start:stop])
        stored = np.array([there[row // length] for row in range(start, stop)], bool)
        if self._array.shards:  # a chunk may also be missing within its shard
            stored &= (values != self._array.fill_value).any(axis=tuple(range(1, values.ndim)))
        return values, stored

    def _is_stored(self, chunk: tuple[int, ...]) -> bool:
        """Checks each file before the library opens it."""
        path = inside(self._root, self._folder / self._array.metadata.encode_chunk_key(chunk))
        if path.exists() and (not path.is_file() or path.stat().st_size > 2 * self._file_bytes + 2**20):
            raise ValueError(f"its chunk {path.name} is no plain file, or is larger than its shape allows")
        if path.exists() and chunk not in self._measured:
            if expands_past(path, self._metadata, self._file_bytes + 2**20):
                raise ValueError(f"its chunk {path.name} expands to more than its shape allows")
            self._measured.add(chunk)
        return path.exists()


def open_array(root: Path, folder: Path) -> ZarrArray | str | None:
    """The array, or why it is left out, or None if the folder is no array."""
    file = next((folder / name for name in METADATA_FILES if os.path.lexists(folder / name)), None)
    if file is None:
        return None
    with reading(os.path.relpath(folder, root)):
        metadata = read_json(inside(root, file))
        if metadata.get("node_type") == "group":
            return None
        codecs = set(_codecs(metadata))
        if unknown := sorted(codecs.difference(_BYTE_CODECS, _PICTURE_CODECS, _TEXT_CODECS, [_SHARDING])):
            allowed = ", ".join((*_BYTE_CODECS, *_PICTURE_CODECS, _SHARDING))
            raise ValueError(f"its codec '{unknown[0]}' is not allowed. These are: {allowed}")
        if codecs.intersection(_TEXT_CODECS) or not _is_numeric(metadata):
            return arrays.NOT_NUMBERS
        if not metadata["shape"]:
            return arrays.NOT_PER_STEP
        return ZarrArray(root, folder, metadata)


def attributes(root: Path, group: Path) -> dict[str, Any]:
    with reading(os.path.relpath(group, root)):
        if (group / "zarr.json").is_file():
            return dict(read_json(inside(root, group / "zarr.json")).get("attributes") or {})
        return dict(read_json(inside(root, group / ".zattrs"))) if (group / ".zattrs").is_file() else {}


def _codecs(metadata: dict[str, Any]) -> Iterator[str]:
    """Every name that either version could act on, whichever the metadata claims to be."""
    for codec in filter(None, (metadata.get("compressor"), *(metadata.get("filters") or ()))):
        yield str(codec["id"])
    for field in ("codecs", "index_codecs", "storage_transformers"):
        for codec in metadata.get(field) or ():
            yield str(codec["name"]).removeprefix("numcodecs.")
            yield from _codecs(codec.get("configuration") or {})


def _is_numeric(metadata: dict[str, Any]) -> bool:
    if metadata["zarr_format"] == 3:
        return isinstance(metadata["data_type"], str) and metadata["data_type"] in _NUMBERS
    return isinstance(metadata["dtype"], str) and np.dtype(metadata["dtype"]).name in _NUMBERS
