import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from openpi_client import msgpack_numpy

from rollyard import codec

PLAIN_DTYPES = st.one_of(arrays.integer_dtypes(), arrays.floating_dtypes(), arrays.boolean_dtypes())


def test_the_known_encoding():
    known = "84c40b5f5f6e6461727261795f5fc3c40464617461c4020102c4056474797065a37c7531c40573686170659102"
    assert codec.encode(np.array([1, 2], np.uint8)).hex() == known


@given(arrays.arrays(PLAIN_DTYPES, arrays.array_shapes(min_dims=0, min_side=0)))
def test_arrays_cross_to_and_from_openpi(array):
    for pack, unpack in ((codec.encode, msgpack_numpy.unpackb), (msgpack_numpy.packb, codec.decode)):
        received = unpack(pack({"a": array.T}))["a"]
        assert received.dtype == array.dtype
        np.testing.assert_array_equal(received, array.T)


def test_scalars_keep_their_type():
    assert type(codec.decode(msgpack_numpy.packb({"a": np.float32(0.5)}))["a"]) is np.float32


@pytest.mark.parametrize("dtype", ["O", "c8", "V4"])
def test_unsafe_dtypes_are_refused_both_ways(dtype):
    with pytest.raises(codec.CodecError, match="refused"):
        codec.encode({"a": np.zeros(1, dtype)})
    with pytest.raises(codec.CodecError, match="refused"):
        codec.decode(msgpack.packb({"a": {b"__ndarray__": True, b"data": bytes(8), b"dtype": dtype, b"shape": [1]}}))


@given(st.data())
def test_a_damaged_message_decodes_to_a_map_or_raises_our_error(data):
    message = bytearray(codec.encode({"a": np.arange(4, dtype=np.float32), "b": np.int64(3)}))
    message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    try:
        assert isinstance(codec.decode(bytes(message[: data.draw(st.integers(len(message) - 3, len(message)))])), dict)
    except codec.CodecError as error:
        assert "msgpack" in str(error) or "map" in str(error)
