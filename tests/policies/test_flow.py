"""The flow policy, trained for real on the toy simulator, where only the picture tells where the goal is."""

import json
import shutil
import urllib.request

import jax
import numpy as np
import pytest
from flax import nnx
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from websockets.sync.client import connect

from policies.checkpoint import CheckpointError, load_model
from policies.flow import attention, layers
from policies.flow.entry import ENTRY
from policies.flow.matching import build_network, sample_chunks
from policies.transforms import QuantileScale, Tokenizer, Transforms
from rollyard.policy.observation import Observation, resize_with_padding
from tests.support.checkpoints import evaluate, served
from tests.support.training import fit

pytestmark = pytest.mark.xdist_group("back ends")


@pytest.fixture
def seen(point_demonstrations):
    return Observation(
        0, "do point", np.zeros(2, np.float32), {"front": next(point_demonstrations[0].frames("front"))[1]}
    )


def successes(recordings):
    return sum(recording.info.outcome == "success" for recording in recordings)


def test_tiny_learns_from_pixels(tiny, toy, tmp_path):
    untrained, trained = (successes(evaluate(tiny.folders[place], toy, tmp_path)) for place in (0, -1))
    assert untrained <= 10 < 18 <= trained
    assert tiny.metrics[500]["validation_loss"] < tiny.metrics[1]["validation_loss"] / 4


@pytest.mark.slow
def test_the_attention_preset_learns_from_pixels_with_binned_state(point_demonstrations, toy, tmp_path):
    trained = fit(point_demonstrations, tmp_path, "small", steps=700, model={"state_encoding": "bins", "execute": 2})
    assert successes(evaluate(trained.folders[0], toy, tmp_path)) >= 17


def test_an_episode_repeats_bit_for_bit_in_any_order_and_records_its_latents(tiny, toy, tmp_path):
    forwards, backwards = (list(evaluate(tiny.folders[-1], toy, tmp_path, order)) for order in ([0, 1, 2], [2, 1, 0]))
    for one, other in zip(forwards, reversed(backwards), strict=True):
        np.testing.assert_array_equal(one.actions, other.actions)
    steps, latents = forwards[0].stream("prefix_z")
    assert steps.tolist() == list(range(0, forwards[0].info.steps, 2))
    assert latents.shape == (len(steps), 256)


def test_asking_for_the_latent_changes_no_action(tiny, seen):
    model = load_model(tiny.folders[-1])
    plain, with_latent, other_noise = (
        model.infer_chunk(seen, 7),
        model.infer_chunk(seen, 7, latents=True),
        model.infer_chunk(seen, 8, latents=True),
    )
    np.testing.assert_array_equal(plain.actions, with_latent.actions)
    np.testing.assert_array_equal(with_latent.extras["prefix_z"], other_noise.extras["prefix_z"])
    assert not plain.extras
    assert not np.array_equal(plain.actions, other_noise.actions)


def test_no_transform_touches_the_latent(tiny, seen, tmp_path):
    def double(info):
        info["transforms"]["action"] = {
            key: [2 * value for value in values] for key, values in info["transforms"]["action"].items()
        }

    original, doubled = (
        load_model(each).infer_chunk(seen, 0, latents=True)
        for each in (tiny.folders[-1], edited(tiny, tmp_path, double))
    )
    np.testing.assert_allclose(doubled.actions, 2 * original.actions, rtol=1e-5)
    np.testing.assert_array_equal(doubled.extras["prefix_z"], original.extras["prefix_z"])


def test_prefix_z_is_the_mean_of_the_unpadded_output_tokens(monkeypatch):
    config = ENTRY.presets["small"].config.model_copy(update={"image_size": 16})
    # Random weights from NumPy and one compiled function: JAX would compile each operation on its own.
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build_network(config, two_values(), seed=0)))
    random, pooled = np.random.default_rng(0), []
    weights = jax.tree.map(lambda each: 0.1 * random.standard_normal(each.shape, np.float32), nnx.to_pure_dict(shapes))
    monkeypatch.setattr(attention, "masked_mean", lambda *given: pooled.append(given) or layers.masked_mean(*given))
    inputs = {
        "images": np.ones((1, 1, 16, 16, 3), np.uint8),
        "state": np.zeros((1, 2)),
        "tokens": np.array([[2, 3, 0, 0]]),
    }
    encode = jax.jit(lambda weights: (nnx.merge(graph, weights).encode(inputs).z, pooled[0][0]))
    latent, tokens = jax.device_get(encode(weights))
    real_tokens = 4 + 1 + 2  # patches, state, words
    np.testing.assert_allclose(latent[0], np.mean(tokens[0, :real_tokens], 0), atol=1e-6)
    weights["embed"]["words"]["embedding"][0] += 5  # the padding token
    np.testing.assert_allclose(encode(weights)[0], latent, atol=1e-6)


def test_the_gpu_preset_has_the_shapes_that_it_promises():
    config = ENTRY.presets["base"].config
    inputs = {
        "images": np.zeros((1, 1, 224, 224, 3), np.uint8),
        "state": np.zeros((1, 2)),
        "tokens": np.ones((1, 4), int),
    }
    chunks, latent = nnx.eval_shape(
        lambda: sample_chunks(build_network(config, two_values(), 0), inputs, jax.numpy.zeros((1, 16, 2)), 10)
    )
    assert (chunks.shape, latent.shape) == ((1, 16, 2), (1, 768))


def two_values():
    scale = QuantileScale(q01=[0, 0], q99=[1, 1])
    return Transforms(
        cameras=["a"], image_size=16, tokenizer=Tokenizer(words=["x", "y"], length=4), state=scale, action=scale
    )


def edited(tiny, tmp_path, change):
    folder = shutil.copytree(tiny.folders[-1], tmp_path / "edited")
    info = json.loads((folder / "checkpoint.json").read_text())
    change(info)
    (folder / "checkpoint.json").write_text(json.dumps(info))
    return folder


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda info: info["transforms"].pop("action"), "transforms.action Field required"),
        (lambda info: info["transforms"].update(state={"min": [0, 0], "max": [1, 1]}), "state.q01 Field required"),
        (lambda info: info["transforms"].update(state={"q01": [0], "q99": [1]}), "have 1 values, but the state has 2"),
        (lambda info: info["config"].update(depth=3), "Cannot load the weights"),
        (lambda info: info.update(format_version=2), "format version 2"),
    ],
)
def test_missing_or_mismatched_parts_refuse_to_load(tiny, tmp_path, change, cause):
    with pytest.raises(CheckpointError, match=cause):
        load_model(edited(tiny, tmp_path, change))


def test_quantiles_and_not_extremes_set_the_scale():
    scale = QuantileScale.fit(np.array([*np.linspace(0, 1, 1000), 1e6])[:, None])
    np.testing.assert_allclose(scale.normalise(np.array([[0.01], [0.5], [0.99]]))[:, 0], [-1, 0, 1], atol=0.01)


def test_near_constant_dimensions_stay_bounded_and_are_named():
    random = np.random.default_rng(0)
    values = np.stack([np.full(500, 0.3), 1.569 + random.uniform(-5e-4, 5e-4, 500), random.normal(size=500)], 1)
    scale = QuantileScale.fit(values)
    assert np.abs(scale.normalise(values + 0.01)[:, :2]).max() < 0.02
    np.testing.assert_allclose(scale.restore(scale.normalise(values)), values, atol=1e-6)
    (warning,) = two_values().model_copy(update={"state": scale}).warnings(["locked", "stiff", "free"], ["a", "b"])
    assert warning.endswith("locked, stiff.")


def test_prompts_are_normalised_and_state_falls_into_256_bins():
    tokenizer = Tokenizer.fit(["open the door"], max_length=8)
    assert tokenizer.encode("  Open_the DOOR.\n").tolist() == tokenizer.encode("open the door").tolist() == [3, 4, 2]
    assert tokenizer.encode("shut door").tolist() == [1, 2, 0]
    assert layers.state_bins(np.array([-3, -1, -0.99, 0, 0.995, 1, 3])).tolist() == [0, 0, 1, 128, 255, 255, 255]


def test_resizing_keeps_proportions():
    resized = resize_with_padding(np.full((20, 40, 3), 200, np.uint8), 8)
    assert resized[:, 0, 0].tolist() == [0, 0, 200, 200, 200, 200, 0, 0]


def request_for(seen):
    return {"observation/image": seen.images["front"], "observation/state": seen.state, "prompt": seen.prompt}


def test_the_server_explains_a_bad_request_and_answers_health_checks(tiny, seen):
    with served(tiny.folders[-1]) as port:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert opener.open(f"http://127.0.0.1:{port}/healthz").read() == b"OK\n"
        for spoil, cause in [
            ({"observation/state": np.zeros(5)}, "must be 2 finite numbers"),
            ({"observation/image": np.zeros((3, 32, 32), np.uint8)}, r"\(height, width, 3\)"),
        ]:
            with pytest.raises(RuntimeError, match=cause):
                WebsocketClientPolicy("127.0.0.1", port).infer(request_for(seen) | spoil)
        with pytest.raises(RuntimeError, match="lacks observation/image"):
            WebsocketClientPolicy("127.0.0.1", port).infer({"prompt": "x"})


def test_the_behavior_protocol_gives_single_actions_from_each_connections_own_queue(tiny, seen):
    request = request_for(seen) | {"rollyard": {"noise_key": 1}}
    chunk = load_model(tiny.folders[-1]).infer_chunk(seen, 1).actions

    def ask(socket):
        socket.send(msgpack_numpy.packb(request))
        return msgpack_numpy.unpackb(socket.recv(30))["action"]

    with served(tiny.folders[-1], "behavior") as port:
        url = f"ws://127.0.0.1:{port}"
        with connect(url, proxy=None) as one, connect(url, proxy=None) as other:
            one.recv(), other.recv()
            answers = [ask(one), ask(other), ask(other)]
            one.send(msgpack_numpy.packb({"reset": True}))
            answers.append(ask(one))
    np.testing.assert_array_equal(answers, chunk[[0, 0, 1, 0]])
