"""TFRecord files and tf.Example messages, without TensorFlow."""

import os
import struct
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

_HEADER, _CHECKSUM = struct.Struct("<QI"), struct.Struct("<I")

Feature = list[bytes] | np.ndarray


def record_offsets(path: Path) -> list[int]:
    """Where each record starts. Only the headers are read."""
    offsets: list[int] = []
    with path.open("rb", buffering=0) as file:
        size, offset = os.fstat(file.fileno()).st_size, 0
        while offset < size:
            offsets.append(offset)
            offset += _HEADER.size + _payload_length(file, offset, len(offsets)) + _CHECKSUM.size
    return offsets


def read_record(path: Path, offset: int, number: int) -> bytes:
    """The payload, with both checksums verified. `number` names the record in an error."""
    with path.open("rb") as file:
        payload = file.read(_payload_length(file, offset, number))
        if file.read(_CHECKSUM.size) != _CHECKSUM.pack(_masked_crc(payload)):
            raise ValueError(f"record {number} fails its checksum")
    return payload


def write_record(file: IO[bytes], payload: bytes) -> None:
    file.write(_HEADER.pack(len(payload), _masked_crc(struct.pack("<Q", len(payload)))))
    file.write(payload)
    file.write(_CHECKSUM.pack(_masked_crc(payload)))


def parse_example(payload: bytes, wanted: Container[str]) -> dict[str, Feature]:
    """Key → a list of bytes, or a flat float32 or int64 array."""
    try:
        example = _Example.FromString(payload)
    except DecodeError as error:
        raise ValueError(f"a record is not a tf.Example: {error}") from error
    features: dict[str, Feature] = {}
    for entry in example.features.feature:
        if entry.key not in wanted:
            continue
        if entry.value.HasField("float_list"):
            features[entry.key] = np.array(entry.value.float_list.value, np.float32)
        elif entry.value.HasField("int64_list"):
            features[entry.key] = np.array(entry.value.int64_list.value, np.int64)
        else:
            features[entry.key] = list(entry.value.bytes_list.value)
    return features


def build_example(features: Mapping[str, Sequence[bytes] | np.ndarray]) -> bytes:
    """Arrays are flattened. Floats become float32, and integers and booleans int64."""
    example = _Example()
    for key, values in features.items():
        feature = example.features.feature.add(key=key).value
        if not isinstance(values, np.ndarray):
            feature.bytes_list.value.extend(values)
        elif values.dtype.kind == "f":
            feature.float_list.value.extend(values.astype(np.float32).ravel().tolist())
        elif values.dtype.kind in "iub":
            feature.int64_list.value.extend(values.astype(np.int64).ravel().tolist())
        else:
            raise TypeError(f"'{key}' holds {values.dtype}, which a tf.Example cannot")
    return example.SerializeToString()


def _payload_length(file: IO[bytes], offset: int, number: int) -> int:
    file.seek(offset)
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size:
        raise ValueError(f"it is cut short in record {number}")
    length, checksum = _HEADER.unpack(header)
    if checksum != _masked_crc(header[:8]):
        raise ValueError(f"the length of record {number} fails its checksum")
    if length + _CHECKSUM.size > os.fstat(file.fileno()).st_size - file.tell():
        raise ValueError(f"it is cut short in record {number}")
    return int(length)


def _masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _example_class() -> Any:
    """TensorFlow's example.proto, in a pool of its own. Protobuf encodes a map as a list of entries."""
    kinds = descriptor_pb2.FieldDescriptorProto
    messages: dict[str, list[tuple[str, Any, bool]]] = {  # fields in the order of their numbers: name, type, repeated
        "BytesList": [("value", kinds.TYPE_BYTES, True)],
        "FloatList": [("value", kinds.TYPE_FLOAT, True)],
        "Int64List": [("value", kinds.TYPE_INT64, True)],
        "Feature": [(f"{kind.lower()}_list", f"{kind}List", False) for kind in ("Bytes", "Float", "Int64")],
        "Entry": [("key", kinds.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("feature", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, (field, kind, repeated) in enumerate(fields, start=1):
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            typed = {"type": kinds.TYPE_MESSAGE, "type_name": kind} if isinstance(kind, str) else {"type": kind}
            message.field.add(name=field, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()
