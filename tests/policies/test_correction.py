"""A2C2's parts, with a base and heads whose right answers are known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from episodes.recorder import Recorder
from policies.base import Needs, PolicyUnusable
from policies.checkpoint import write_info
from policies.chunking import ChunkSession, Schedule
from policies.correction.head import TorchHead
from policies.correction.info import PRESETS, Base, CorrectionInfo
from policies.correction.network import HeadNetwork
from policies.correction.session import Correction, pad_chunk
from policies.correction.trainer import train
from policies.correction.tuples import CachedEpisode, HeadJob, Tuples, cache_chunks, is_cached
from policies.flow.matching import guide_weights, sample_chunks
from policies.transforms import QuantileScale
from rollyard.policy.observation import Observation
from rollyard.recording import EpisodeInfo, Recording
from tests.support.own_server import served, talking
from tests.support.stamping import HORIZON, Stamping, specs_of
from tests.support.training import Observer, numbered


def info_of(specs, preset="light", cameras=(), horizon=HORIZON, latent=1):
    state, action = (
        QuantileScale(q01=[-200] * each.size, q99=[200] * each.size) for each in (specs.state, specs.action)
    )
    base = Base(name="base", identity="", horizon=horizon, latent_width=latent)
    return CorrectionInfo(
        config=PRESETS[preset].config, base=base, specs=specs, cameras=cameras, state=state, action=action
    )


class Telling:
    """A head whose delta is (the step that it sees, 100 × its chunk's step)."""

    def __init__(self, cameras=()):
        self.info, self.calls = info_of(specs_of(), cameras=cameras), []

    def delta(self, state, frames, padded, offset):
        self.calls.append((padded.chunk[offset].tolist(), padded.latent.item(), [frame[0, 0, 0] for frame in frames]))
        return np.array([state[1], 100 * padded.latent.item()])


def roll_out(session, steps):
    needs, decisions = session.first_needs, []
    for step in range(steps):
        images = {camera: np.full((16, 16, 3), step, np.uint8) for camera in needs.cameras}
        decisions.append(session.act(Observation(step, "", np.float32([0, step]), images)))
        needs = decisions[-1].needs
    return decisions


def test_each_action_is_corrected_at_its_own_step_with_its_own_chunk():
    base, head = Stamping(), Telling(cameras=(1,))
    inner = ChunkSession(base.infer_chunk, ("top", "wrist"), base.specs.action, Schedule(execute=3, delay=2))
    decisions = roll_out(Correction(head, residual_scale=0.5, delta_clip=7).wrap(inner), 9)
    rows = [[0, 0], [0, 1], [0, 2], [0, 3], [0, 4], [3, 2], [3, 3], [3, 4], [6, 2]]
    assert head.calls == [(row, row[0], [step]) for step, row in enumerate(rows)]
    residuals = [[min(step, 7) / 2, 3.5 * (row[0] > 0)] for step, row in enumerate(rows)]
    assert [each.actions.tolist() for each in decisions] == np.add(rows, residuals)[:, None].tolist()
    assert [each.extras["residual"].tolist() for each in decisions] == residuals
    assert base.seen == [(step, ["top", "wrist"]) for step in (0, 3, 6)]
    assert [each.needs for each in decisions[:3]] == [Needs(("wrist",))] * 2 + [Needs(("top", "wrist"))]


def test_a_head_refuses_a_base_without_its_latent_or_with_longer_chunks():
    for actions, latent, cause in [
        (np.zeros((6, 2)), None, "latent of 1 values"),
        (np.zeros((7, 2)), np.zeros(1), "chunks of 7"),
    ]:
        with pytest.raises(PolicyUnusable, match=cause):
            pad_chunk(actions, latent, HORIZON, 1)
    assert pad_chunk(np.ones((4, 2)), None, HORIZON, 0).mask.tolist() == [True] * 4 + [False] * 2


@pytest.mark.parametrize("protocol", ["openpi", "behavior"])
def test_a_corrected_policy_is_served_step_by_step_in_each_protocol(protocol):
    def action(ask, step):
        request = {"observation/image": np.zeros((16, 16, 3), np.uint8), "observation/state": np.float32([0, step])}
        reply = ask(request | {"prompt": "", "__action_chunk_size__": 2})
        assert "action_chunk" not in reply
        return (reply["action"][None] if protocol == "behavior" else reply["actions"]).tolist()

    with (
        served(Stamping(), protocol, correction=Correction(Telling())) as url,
        talking(url) as one,
        talking(url) as other,
    ):
        assert [action(one, step) for step in (1, 2)] == [[[2, 100]], [[3, 101]]]
        assert action(other, 5) == [[10, 500]]
        assert [action(one, step) for step in (3, 4)] == [[[4, 102]], [[8, 400]]]


@pytest.mark.parametrize("cameras", [(), (0,)])
def test_tuples_pair_each_chunk_with_the_later_steps_of_its_own_episode(tmp_path, cameras):
    episodes = []
    for number, steps in [(7, 9), (8, 3)]:
        recording, file = numbered(tmp_path, number, steps, stride=2), tmp_path / f"{number}.npz"
        assert not is_cached(file)
        cache_chunks(Stamping(), 1, recording, file)
        episodes.append(CachedEpisode(recording.folder, file))
    tuples = Tuples(info_of(specs_of(), cameras=cameras), episodes, tmp_path / "tuples")
    batch = tuples.batch(np.arange(len(tuples)))
    expected = [
        (number, t, k)
        for number, steps in [(7, 9), (8, 3)]
        for t in range(0, steps, 2)
        for k in range(0, HORIZON, 2 if cameras else 1)
        if t + k < steps
    ]
    np.testing.assert_allclose(200 * batch["state"], [(number, t + k) for number, t, k in expected], atol=1e-4)
    np.testing.assert_allclose(200 * batch["target"], [(number - t, t) for number, t, k in expected], atol=1e-4)
    assert list(zip(batch["latent"][:, 0], batch["offset"], strict=True)) == [(t, k) for _, t, k in expected]
    assert batch["images"][:, :, 9, 9, 1].tolist() == [[t + k] * len(cameras) for _, t, k in expected]
    file.write_bytes(file.read_bytes()[:-9])
    assert not is_cached(file)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_head_learns_a_known_residual(tmp_path, preset):
    """The label is the first state value, then 0; the base's second value is its row. So the head must undo that."""
    random, specs, episodes = np.random.default_rng(0), specs_of(), []
    for number in range(8):
        recorder = Recorder(tmp_path / str(number), specs)
        for value in random.uniform(-3, 3, 30):
            recorder.add_observation([value, 0])
            recorder.add_frames({"front": np.zeros((16, 16, 3), np.uint8)})
            recorder.add_action([value, 0])
        recorder.finish(EpisodeInfo(task="t"))
        episodes.append(CachedEpisode(tmp_path / str(number), tmp_path / f"{number}.npz"))
        cache_chunks(Stamping(), 1, Recording(episodes[-1].recording), episodes[-1].chunks)
    scale = QuantileScale(q01=[-3, -3], q99=[3, 3])
    info = info_of(specs, preset).model_copy(update={"state": scale, "action": scale})
    data = Tuples(info, episodes[:6], tmp_path / "a"), Tuples(info, episodes[6:], tmp_path / "b")
    train(HeadJob(info, *data, 250, 32, 2e-3, 0, tmp_path / "head"), Observer())
    head = TorchHead(tmp_path / "head")
    assert head.info.metrics["validation_loss"] < head.info.metrics["base_loss"] / 100
    padded = pad_chunk(np.float32([[0, row] for row in range(HORIZON)]), np.zeros(1, np.float32), HORIZON, 1)
    np.testing.assert_allclose(head.delta(np.float32([2, 0]), [], padded, 4), [2, -4], atol=0.25)


@pytest.mark.parametrize("preset", PRESETS)
def test_behaviors_sizes_fit_and_padded_actions_change_nothing(preset):
    info = info_of(specs_of(256, 23, ("head", "wrist")), preset, cameras=(0, 1), horizon=32, latent=2048)
    torch.manual_seed(0)
    network, side = HeadNetwork(info).eval(), info.config.image_size
    inputs = {
        "state": torch.randn(2, 256),
        "chunk": torch.randn(2, 32, 23),
        "latent": torch.randn(2, 2048),
        "mask": (torch.arange(32) < 20).repeat(2, 1),
        "offset": torch.tensor([0, 19]),
        "images": torch.randint(256, (2, 2, side, side, 3), dtype=torch.uint8),
    }
    assert network(inputs).shape == (2, 23) and not network(inputs).any()
    torch.nn.init.normal_(network.out.weight)
    before = network(inputs)
    inputs["chunk"][:, 20:] = 9
    assert torch.equal(network(inputs), before)
    for name in ("state", "chunk", "latent", "offset", "images"):
        assert not torch.allclose(network(inputs | {name: inputs[name].flip(0)}), before), name


def test_the_served_light_head_equals_the_trained_network_at_every_offset(tmp_path):
    info, random = info_of(specs_of(), cameras=(0,), latent=3), np.random.default_rng(0)
    torch.nn.init.normal_((network := HeadNetwork(info).eval()).out.weight)
    write_info(tmp_path, info), save_file(network.state_dict(), tmp_path / "weights.safetensors")
    head = TorchHead(tmp_path)
    for offset in range(HORIZON):
        state, frame = random.normal(0, 99, 2), random.integers(0, 256, (32, 32, 3), np.uint8)
        padded = pad_chunk(random.normal(0, 99, (offset + 1, 2)), random.normal(size=3), HORIZON, 3)
        inputs = {"state": state / 200, "chunk": padded.chunk / 200, "latent": padded.latent}
        inputs = {name: np.float32(values) for name, values in inputs.items()} | {
            "mask": padded.mask,
            "offset": offset,
            "images": frame[None],
        }
        expected = 200 * network({name: torch.tensor(values)[None] for name, values in inputs.items()})[0]
        np.testing.assert_allclose(head.delta(state, [frame], padded, offset), expected.detach(), rtol=1e-3)


def test_real_time_chunking_weighs_actions_as_published():
    c = np.array([3, 2, 1]) / 4
    np.testing.assert_allclose(guide_weights(8, 5, 2), [1, 1, *(c * (np.exp(c) - 1) / (np.e - 1)), 0, 0, 0], rtol=1e-6)


def test_real_time_chunking_follows_the_published_update():
    """For a network whose estimate is half its input, the update can be written without gradients."""
    halving = SimpleNamespace(encode=lambda _: SimpleNamespace(z=None), denoise=lambda _, noisy, time: noisy / 2)
    noise, target, weights = np.float32([[[1], [2], [3]]]), np.float32([[4], [4], [0]]), np.float32([1, 0.5, 0])
    x = noise[0].astype(float)
    for s in (0, 0.25, 0.5, 0.75):
        gain = min(3, (s**2 + (1 - s) ** 2) / (s * (1 - s))) if s else 3
        x = x + ((x / 2 - x) / (1 - s) + gain * weights[:, None] * (target - x / 2) / 2) / 4
    guided, _ = sample_chunks(halving, {}, noise, 4, {"target": target, "weights": weights, "strength": 3.0})
    np.testing.assert_allclose(guided[0], x, rtol=1e-5)
    np.testing.assert_allclose(guided[0, 2], sample_chunks(halving, {}, noise, 4)[0][0, 2], rtol=1e-5)


def test_the_guide_is_what_remains_of_the_previous_chunk():
    guides, base = [], Stamping()
    schedule = Schedule("real_time_chunking", execute=2, delay=1, guidance=3)
    session = ChunkSession(
        lambda seen: guides.append(seen.guide) or base.infer_chunk(seen), (), base.specs.action, schedule
    )
    for step in (0, 2, 4):
        session.act(Observation(step, "", np.float32([0, step]), {}))
    assert guides[0] is None and (guides[2].delay, guides[2].strength) == (1, 3)
    assert guides[2].remainder.tolist() == [[2, 2], [2, 3], [2, 4], [2, 5]]
