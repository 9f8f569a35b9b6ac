"""The RLDS reader: ranges, kinds of feature, and files that it must not read."""

import json
import zlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from episodes.formats import key_choice
from episodes.formats.rlds.read import RldsSource
from episodes.formats.rlds.write import write_rlds
from episodes.formats.sources import SourceError, Warnings
from tests.support.export_fixtures import make, write
from tests.support.import_fixtures import converted
from tests.support.rlds_fixtures import TEXT, action_map, encoded, image, rlds, tensor


def numbered(root, lengths, **more):
    numbers = iter(range(sum(lengths)))
    shards = [[{"steps/action": np.full(2, next(numbers), "f4")} for _ in range(length)] for length in lengths]
    return rlds(root, {"action": tensor(1)}, shards, **more)


def numbers_in(source, *span):
    return [int(episode.vector("action")[0, 0]) for episode in source.episodes(*span)]


def only_episode(root, nodes, values, **more):
    source = RldsSource(rlds(root, nodes, [[values]], **more), Warnings())
    return source, next(source.episodes())


def test_an_action_map_is_joined_in_the_usual_order(tmp_path):
    (recording,), _ = converted(action_map(tmp_path / "set"), tmp_path, rate=3)
    assert_array_equal(recording.actions, [[1, 1, 1, 2, 2, 2, 3]] * 3)
    assert_array_equal(recording.states, [[5] * 7 + [6]] * 3)
    assert (recording.info.prompt, recording.specs.camera_names) == ("pick the can", ("image",))
    assert recording.info.outcome == "success"


def test_ranges_are_right_though_the_declared_lengths_are_not(tmp_path):
    source = RldsSource(numbered(tmp_path, [3, 0, 1, 4], declared=[2, 0, 1, 4]), Warnings())
    assert [numbers_in(source, *span) for span in ((5, 7), (2, 4), (7,), (8,), (3, 3))] == [[5, 6], [2, 3], [7], [], []]
    assert (source.count, source.warnings.sentences()) == (7, [])
    assert (source.survey(), numbers_in(source)) == (8, list(range(8)))
    assert source.warnings.sentences() == ["set-train.tfrecord-00000-of-00004 should hold 2 episodes and holds 3."]


def test_a_range_reads_neither_earlier_records_nor_later_shards(tmp_path):
    first, _, last = sorted(numbered(tmp_path, [2, 2, 2]).glob("*tfrecord*"))
    first.write_bytes(first.read_bytes().replace(b"action", b"broken"))
    last.write_bytes(last.read_bytes()[:-1])
    source = RldsSource(tmp_path, Warnings())
    assert numbers_in(source, 2, 4) == [2, 3]
    with pytest.raises(SourceError, match=f"{first.name}: record 2 fails its checksum"):
        numbers_in(source, 1, 2)
    with pytest.raises(SourceError, match=f"{last.name}: it is cut short in record 2"):
        source.survey()


def test_pictures_come_as_stored(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    stored = [encoded(pixels), b"", encoded(pixels, "JPEG")]
    nodes = {"packed": image(16, 16, 3), "raw": tensor(16, 16, 3, dtype="uint8", encoding="zlib")}
    values = {"steps/packed": stored, "steps/raw": [zlib.compress(pixels.tobytes())]}
    _, episode = only_episode(tmp_path, nodes, values)
    assert list(episode.pictures("packed")) == [stored[0], None, stored[2]]
    assert episode.pictures("raw") is None
    assert_array_equal(list(episode.frames("raw")), [pixels])


def test_what_cannot_be_read_has_a_reason(tmp_path):
    expected = {
        "depth": (image(32, 32, 1, dtype="uint16"), "one channel"),
        "distances": (tensor(32, 32), "without colours"),
        "floats": (tensor(32, 32, 3), "picture of float32"),
        "points": (tensor(-1, 3), "no fixed size"),
        "history": ({"sequence": {"feature": tensor(3)}}, "a sequence"),
        "objects": (tensor(3, dtype="object", encoding="bytes"), "neither numbers"),
        "names": (tensor(3, dtype="string"), "a single text"),
    }
    nodes = {"action": tensor(4, 4)} | {key: node for key, (node, _) in expected.items()}
    of_episode = {"seed": tensor(dtype="int64"), "success": tensor(dtype="bool")}
    source, episode = only_episode(tmp_path, nodes, {"success": np.array([0])}, of_episode=of_episode)
    assert (list(source.keys), set(source.unreadable), episode.outcome) == (["action"], {*expected, "seed"}, "failure")
    assert [key for key, (_, words) in expected.items() if words not in source.unreadable[key]] == []


def test_texts_per_step_also_as_padded_numbers(tmp_path):
    texts = ["push the étoile", "stop"]
    padded = np.array([list(text.encode().ljust(32, b"\0")) for text in texts])
    nodes = {"instruction": tensor(32, dtype="int32"), "prompt": tensor(2, dtype="int32"), "said": TEXT}
    values = {"steps/instruction": padded, "steps/prompt": np.array([101, 2054]), "steps/said": [b"a", b"b"]}
    source, episode = only_episode(tmp_path, nodes, values)
    assert [episode.texts(key) for key in nodes] == [texts, [], ["a", "b"]]
    assert "prompt holds numbers that are no text" in source.warnings.sentences()[0]


def test_of_ten_future_actions_the_first_is_taken(tmp_path):
    parts = {
        "xyz_residual": np.arange(30),
        "axis_angle_residual": 100 + np.arange(30),
        "target_close": np.arange(7, 17),
    }
    nodes = {f"action/future/{name}": tensor(len(row)) for name, row in parts.items()}
    values = {f"steps/action/future/{name}": np.array([row, -row], "f4") for name, row in parts.items()}
    source, episode = only_episode(tmp_path, nodes, values)
    first = np.array([0, 1, 2, 100, 101, 102, 7])
    assert_array_equal(np.hstack([episode.vector(key) for key in key_choice.guess(source).action]), [first, -first])


def test_a_step_of_another_size_does_not_shift_the_rest(tmp_path):
    steps = [np.zeros(size, "f4").tobytes() for size in (1, 3)]
    _, episode = only_episode(tmp_path, {"action": tensor(2, encoding="bytes")}, {"steps/action": steps})
    with pytest.raises(SourceError, match="a step does not hold 2 values"):
        episode.vector("action")


def test_compressed_steps_are_unpacked_one_by_one_and_within_a_limit(tmp_path):
    nodes = {"raw": tensor(16, 16, 3, dtype="uint8", encoding="zlib"), "action": tensor(2**26, encoding="zlib")}
    steps = [zlib.compress(bytes(16 * 16 * 3)), b"damage"]
    _, episode = only_episode(tmp_path, nodes, {"steps/raw": steps, "steps/action": steps})
    assert next(episode.frames("raw")).shape == (16, 16, 3)
    with pytest.raises(SourceError, match="too large for one episode"):
        episode.vector("action")


def test_an_export_gives_its_note_or_else_its_rate(tmp_path):
    root = write(write_rlds, tmp_path, make([2]))
    assert RldsSource(root, Warnings()).exported.control_dt == 0.05
    (root / "rollyard.json").write_text(json.dumps({"cameras": 3}))
    with pytest.raises(SourceError, match=r"Cannot read rollyard\.json"):
        RldsSource(root, Warnings())
    (root / "rollyard.json").unlink()
    assert RldsSource(root, Warnings()).rate == 20


@pytest.mark.parametrize("pattern", ["features.json", "dataset_info.json", "rollyard.json", "*tfrecord*"])
def test_no_file_may_be_a_link_out_or_a_pointer(tmp_path, pattern):
    root = write(write_rlds, tmp_path / "set", make([2]))
    file = next(root.glob(pattern))
    file.symlink_to(file.rename(tmp_path / "elsewhere"))
    with pytest.raises(SourceError, match=f"{file.name} leads outside"):
        RldsSource(root, Warnings()).survey()
    file.unlink()
    file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n")
    with pytest.raises(SourceError, match=f"{file.name}.* Git LFS pointer"):
        RldsSource(root, Warnings()).survey()
