"""msgpack with NumPy arrays, in the encoding that OpenPI, BEHAVIOR and Positronic share.

The encoding of the msgpack-numpy package is read too, but not with that package, which unpickles object arrays.
"""

from typing import Any

import msgpack
import numpy as np

# The markers are bytes on purpose: peers read string keys as an ordinary map.
_ARRAY, _SCALAR = b"__ndarray__", b"__npgeneric__"
_DATA, _DTYPE, _SHAPE = b"data", b"dtype", b"shape"
_REFUSED_KINDS = "OVc"  # object, void, complex
_ND, _TYPE, _KIND = b"nd", b"type", b"kind"  # msgpack-numpy's
_NUMERIC_KINDS = "biuf"


class CodecError(ValueError):
    """A message that cannot be encoded or decoded."""


class _NotNumeric(CodecError):
    pass


def encode(message: Any, *, either_encoding: bool = False) -> bytes:
    """With `either_encoding`, arrays have msgpack-numpy's markers too. Each decoder ignores those of the other."""
    try:
        return msgpack.packb(message, default=_pack_for_either if either_encoding else _pack)
    except (TypeError, ValueError, OverflowError) as error:
        raise CodecError(f"cannot encode the message: {error}") from error


def decode(frame: bytes | str) -> dict[str, Any]:
    """Decodes one websocket frame, which must hold a map. Arrays come back read-only."""
    if isinstance(frame, str):
        raise CodecError(f"expected a binary frame, got text: {frame[:200]!r}")
    try:
        message = msgpack.unpackb(frame, object_hook=_unpack)
    except _NotNumeric:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, SyntaxError) as error:
        raise CodecError(f"not a valid msgpack message: {error!r}") from error
    if not isinstance(message, dict):
        raise CodecError(f"expected a map, got {type(message).__name__}")
    return message


def decode_array(data: Any, dtype: Any, shape: Any) -> np.ndarray:
    try:
        return np.frombuffer(data, _plain_dtype(dtype)).reshape(shape)
    except (ValueError, TypeError, OverflowError, SyntaxError) as error:
        raise CodecError(f"not a valid array: {error}") from error


def _plain_dtype(dtype: Any) -> np.dtype:
    checked = np.dtype(dtype)
    if checked.kind in _REFUSED_KINDS:
        raise ValueError(f"arrays of dtype {checked} are refused")
    return checked


def _pack(value: Any) -> dict[bytes, Any]:
    if isinstance(value, np.ndarray):
        dtype = _plain_dtype(value.dtype).str
        return {_ARRAY: True, _DATA: value.tobytes(), _DTYPE: dtype, _SHAPE: value.shape}
    if isinstance(value, np.generic):
        return {_SCALAR: True, _DATA: value.item(), _DTYPE: _plain_dtype(value.dtype).str}
    raise TypeError(f"unsupported type {type(value).__name__}")


def _pack_for_either(value: Any) -> dict[bytes, Any]:
    entries = _pack(value)
    # Without `kind`, which msgpack-numpy does not need, and on whose value other readers of `nd` disagree.
    return entries | {_ND: True, _TYPE: entries[_DTYPE]} if _ARRAY in entries else entries


def _unpack(entries: dict[Any, Any]) -> Any:
    if _ARRAY in entries:
        return decode_array(entries[_DATA], entries[_DTYPE], entries[_SHAPE])
    if _SCALAR in entries:
        return _plain_dtype(entries[_DTYPE]).type(entries[_DATA])
    if _ND in entries and _DATA in entries:
        return _unpack_msgpack_numpy(entries)
    return entries


def _unpack_msgpack_numpy(entries: dict[Any, Any]) -> Any:
    dtype = entries[_TYPE]  # a list of fields, for a structured array or one of pickled objects
    if entries.get(_KIND) in (b"O", b"V") or isinstance(dtype, list) or np.dtype(dtype).kind not in _NUMERIC_KINDS:
        raise _NotNumeric(f"in msgpack-numpy's encoding only numbers are read, and dtype {dtype!r:.80} is refused")
    if entries[_ND]:
        return decode_array(entries[_DATA], dtype, entries[_SHAPE])
    return decode_array(entries[_DATA], dtype, ())[()]
