"""The loader, on recordings whose every value names its episode and step."""

import resource
import shutil
import threading
import weakref
from collections import Counter
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from episodes.loading.loader import Loader
from episodes.loading.order import Order
from policies.samples import Mixture, encode, hold_out
from policies.training import Cluster, TrainingError
from rollyard.recording import RecordingError
from tests.support.training import job_for, mixture, numbered, source


def ids(clip):
    return {"id": np.array([(clip.dataset, clip.episode, clip.start + row) for row in range(clip.length)])}


def drawn(counts, weights, batch, stop, *, start=0, buffer=10**9, seed=0, decode=ids, **options):
    with closing(Loader(Order(counts, weights, batch, seed, buffer), decode, **options)) as loader:
        return [list(map(tuple, each["id"].tolist())) for each in loader.batches(start, stop)]


def flat(batches):
    return [sample for batch in batches for sample in batch]


lengths = st.lists(st.integers(1, 90), min_size=1, max_size=12)


@given(lengths, st.sampled_from([1, 4, 6, 16]), st.sampled_from([1, 200, 10**9]), st.integers(0, 99))
def test_an_epoch_visits_every_sample_once(counts, batch, buffer, seed):
    counts[0] += -sum(counts) % batch
    epoch = sum(counts) // batch
    seen = flat(drawn([counts], [1], batch, 2 * epoch, buffer=buffer, seed=seed))
    every = [(0, episode, step) for episode, count in enumerate(counts) for step in range(count)]
    assert sorted(seen[: len(every)]) == sorted(seen[len(every) :]) == every


def test_epochs_and_seeds_shuffle_differently():
    two_epochs, other_seed = drawn([[40] * 8], [1], 8, 80), drawn([[40] * 8], [1], 8, 40, seed=1)
    assert two_epochs[:40] not in (two_epochs[40:], other_seed)
    assert np.mean([len({episode for _, episode, _ in batch}) for batch in two_epochs]) > 5


@given(lengths, lengths, st.sampled_from([2, 4, 8]), st.sampled_from([50, 10**9]))
def test_hosts_get_disjoint_parts_of_the_batch_that_one_host_would_get(one, other, hosts, buffer):
    counts = [[16, *one], [16, *other]]
    parts = [drawn(counts, [2, 1], 16, 30, buffer=buffer, host=host, hosts=hosts) for host in range(hosts)]
    assert [flat(step) for step in zip(*parts, strict=True)] == drawn(counts, [2, 1], 16, 30, buffer=buffer)
    assert sum(len(set(flat(part))) for part in parts) == len(set(flat(flat(parts))))


def test_datasets_are_drawn_by_weight_whatever_their_size_and_with_fewer_threads_than_datasets():
    threads = set()
    samples = drawn(
        [[500] * 4, [10], [100], [64]],
        [1, 6, 2.5, 0.5],
        8,
        500,
        threads=1,
        decode=lambda clip: threads.add(threading.get_ident()) or ids(clip),
    )
    shares = Counter(dataset for dataset, _, _ in flat(samples))
    np.testing.assert_allclose([shares[dataset] / 4000 for dataset in range(4)], [0.1, 0.6, 0.25, 0.05], atol=0.003)
    assert len(threads) == 1


@given(st.integers(1, 300), st.sampled_from([64, 10**9]))
def test_resuming_gives_the_batches_that_would_have_come(start, buffer):
    data = ([[50, 7, 90], [33] * 5], [1, 3], 6)
    assert drawn(*data, start + 3, start=start, buffer=buffer) == drawn(*data, start + 3, buffer=buffer)[start:]


@pytest.mark.parametrize("start", [0, 10**3, 10**12])
def test_resuming_decodes_no_more_than_a_buffer_at_any_step(start):
    decoded = []
    drawn([[320] * 500], [1], 8, start + 1, start=start, buffer=2048, decode=lambda c: decoded.append(c) or ids(c))
    assert 0 < sum(clip.length for clip in decoded) <= 2048


def test_data_far_larger_than_the_buffer_are_never_held_whole():
    held, most = weakref.WeakValueDictionary(), []

    def decode(clip):
        rows = ids(clip)
        held[clip] = rows["id"]
        most.append(32 * len(held))
        return rows

    assert len(set(flat(drawn([[320] * 100], [1], 16, 2000, buffer=2048, decode=decode, threads=1)))) == 32_000
    assert max(most) <= 1.5 * 2048  # a batch that is being put together may keep a clip of the last window


def three_passes(**options):
    """The batches, and how often each of 20 clips was decoded. The buffer holds a tenth of them."""
    decoded = []

    def decode(clip):
        decoded.append(clip)
        return ids(clip) | {"no camera": np.zeros((clip.length, 0, 3), np.uint8)}

    return drawn([[64] * 10], [1], 1, 3 * 640, buffer=64, decode=decode, threads=1, **options), Counter(decoded)


def test_what_does_not_fit_in_memory_is_decoded_once_and_leaves_no_file(tmp_path):
    (plain, often), (spilt, once) = three_passes(), three_passes(scratch=tmp_path)
    assert spilt == plain and list(once.values()) == [1] * 20 and min(often.values()) > 1
    assert not list(tmp_path.iterdir())


def test_half_of_the_disk_stays_free(tmp_path, monkeypatch, caplog):
    free = iter(range(10**6, 0, -(10**5)))  # as if each clip took a tenth
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=next(free)))
    found, decoded = three_passes(scratch=tmp_path)
    assert found == three_passes()[0] and list(decoded.values()).count(1) == 4
    assert caplog.text.count("more than half of the free space") == 1


def test_a_write_that_fails_midway_costs_only_time(tmp_path, caplog):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, usual[1]))  # a clip takes 768 bytes
    try:
        found, decoded = three_passes(scratch=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert found == three_passes()[0] and list(decoded.values()).count(1) == 2
    assert "File too large" in caplog.text


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    root = tmp_path_factory.mktemp("two")
    return [numbered(root, n, 70, stride=3) for n in range(2)], [numbered(root, n, 40) for n in (100, 101)]


def batches(data, job, start=0, stop=20):
    transforms = data.fit_transforms(16, 4)
    with closing(data.loader(job, transforms, horizon=4)) as loader:
        return transforms, list(loader.batches(start, stop))


def test_each_row_has_the_frame_and_state_of_one_step_and_the_labels_from_there_on(two, tmp_path):
    data = Mixture([source(two[0], "a"), source(two[1], "b")], print)
    transforms, found = batches(data, job_for([], tmp_path, buffer_bytes=2**15))
    for batch in found:
        episode, step = batch["images"][:, 0, 8, 8, :2].T.astype(int)
        labels = transforms.action.restore(batch["actions"])
        last = np.where(episode < 100, 69, 39)
        np.testing.assert_allclose(transforms.state.restore(batch["state"]).T, [episode, step], atol=1e-3)
        np.testing.assert_allclose(labels[..., 1], np.minimum(step[:, None] + range(4), last[:, None]), atol=1e-3)
        assert not np.any(step[episode < 100] % 3)


def test_statistics_are_those_of_the_weighted_mixture(two):
    def upper(weight):
        return Mixture([source(two[0], "a"), source(two[1], "b", weight)], print).fit_transforms(16, 4).state.q99[0]

    # The top 1% of the mixture is the second dataset's last episode, then its first, then none of it.
    assert [upper(1), upper(0.015), upper(0.005)] == [101, 100, 1]


def test_augmentation_repeats_on_any_number_of_hosts_and_is_on_for_compressed_frames_only(two, tmp_path):
    data, job = mixture(two[1]), job_for([], tmp_path)
    (plain,), (changed,) = (batches(data, replace(job, augment=each), 5, 6)[1] for each in (None, True))
    halves = [batches(data, replace(job, augment=True, cluster=Cluster(2, rank)), 5, 6)[1][0] for rank in (0, 1)]
    np.testing.assert_array_equal(np.concatenate([half["images"] for half in halves]), changed["images"])
    np.testing.assert_array_equal(plain["actions"], changed["actions"])
    assert np.ptp(plain["images"], axis=(2, 3)).max() == 0 < np.ptp(changed["images"], axis=(2, 3)).max()
    compressed = mixture([numbered(tmp_path, 0, 5, lossy_frames=True)])
    assert (compressed.augments(job), compressed.augments(replace(job, augment=False))) == (True, False)


def test_torch_gets_the_same_batches():
    import torch

    from episodes.loading.torch_batches import TorchBatches

    with closing(Loader(Order([[50, 30]], [1], 8, 0, 10**9), ids)) as loader:
        tensors = [each["id"] for each in torch.utils.data.DataLoader(TorchBatches(loader, 3, 9), batch_size=None)]
    np.testing.assert_array_equal(torch.stack(tensors).numpy(), drawn([[50, 30]], [1], 8, 9)[3:])


def test_whole_episodes_are_held_out_but_never_most_of_a_task_or_its_only_one():
    class Episode:
        def __init__(self, task):
            self.task = task

    in_turns = [Episode(number % 20) for number in range(400)]
    training, validation = hold_out(in_turns)
    assert (len(training), len(validation)) == (381, 19)
    assert max(Counter(each.task for each in validation).values()) == 1
    assert hold_out([Episode(number) for number in range(50)])[1] == []


def test_what_cannot_be_learnt_from_is_left_out_or_refused_by_name(two, tmp_path):
    warnings = []
    wider = numbered(tmp_path, 1, 5, cameras=["wrist", "front"])
    data = Mixture([source([wider], "a"), source([*two[1], numbered(tmp_path, 2, 0)], "b")], warnings.append)
    assert (data.specs.camera_names, len(data.episodes)) == (("front",), 3)
    assert [warning.rpartition(": ")[2] for warning in warnings[:2]] == ["wrist.", "1."]
    for odd, cause in [
        (numbered(tmp_path, 3, 5, state_size=3), "state has 2 values in 'a' and 3 in 'b'"),
        (numbered(tmp_path, 4, 5, cameras=["top"]), "no camera in common: 'a' has front; 'b' has top"),
        (numbered(tmp_path, np.nan, 5, cameras=[]), "no camera in common"),
    ]:
        with pytest.raises(TrainingError, match=cause):
            Mixture([source(two[1], "a"), source([odd], "b")], print)
    with pytest.raises(TrainingError, match="no episode with finite values"):
        mixture([odd])


def test_a_damaged_video_is_named(tmp_path):
    recording = numbered(tmp_path, 0, 40)
    transforms = mixture([recording]).fit_transforms(16, 4)
    video = recording.folder / "frames/front.mp4"
    video.write_bytes(video.read_bytes()[:-600])
    with pytest.raises(RecordingError, match=r"frames/front\.mp4"):
        encode(recording, transforms, 4)
