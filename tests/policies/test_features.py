"""The encoder and the feature server, on tiny models of real architectures."""

import base64
import io
import json
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from urllib.error import HTTPError

import numpy as np
import pytest
import torch
from PIL import Image

from policies.base import PolicyUnusable
from policies.controller import server
from policies.controller.client import FeatureClient
from policies.controller.encoder import Encoder
from policies.controller.features import Features, FeatureSpec, pack_bfloat16, unpack_bfloat16
from tests.support import tiny_vlms
from tests.support.checkpoint_folders import POINTER
from tests.support.helpers import closed_port, wait_until

pytestmark = pytest.mark.xdist_group("controller")
FRAMES = np.random.default_rng(0).integers(256, size=(6, 20, 20, 3), dtype=np.uint8)
SPEC = FeatureSpec(vlm="none", image_size=32, question="Is there a {name}?", layer=-1, pooling="last")


def spec_of(build, folder, **changes):
    return SPEC.model_copy(update={"vlm": build(folder), **changes})


@contextmanager
def served(encode, info=None, **settings):
    running = server.open_server(encode, info or SPEC.model_dump() | {"adapter": ""}, **settings)
    threading.Thread(target=running.run, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{running.effective_port}"
    finally:
        running.task_dispatcher.shutdown()
        running.trigger.pull_trigger(running.close)


def post(url, body, **headers):
    request = urllib.request.Request(
        f"{url}/feat", body if isinstance(body, bytes) else json.dumps(body).encode(), headers
    )
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return 200, json.load(reply)
    except HTTPError as error:
        return error.code, json.load(error)


def png(frame):
    Image.fromarray(frame).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def first_pixel(batches):
    def encode(frames, names):
        batches.append(len(frames))
        return [Features(frame[0, 0].astype(np.float32)) for frame in frames]

    return encode


def test_every_bfloat16_travels_exactly():
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    values = every.view(torch.bfloat16).float().numpy()
    text = base64.b64encode(every.numpy().tobytes()).decode()
    assert unpack_bfloat16(text).tobytes() == values.tobytes()
    assert pack_bfloat16(values) == text


@pytest.mark.parametrize(("build", "width", "tokens"), [(tiny_vlms.idefics, 24, 4), (tiny_vlms.llava, 40, 16)])
def test_any_model_gives_a_feature_of_its_own_width_whatever_shares_its_batch(tmp_path, build, width, tokens):
    for pooling, size in (("last", width), ("mean", width), ("image", width * (tokens + 1))):
        encoder = Encoder(spec_of(build, tmp_path, pooling=pooling))
        alone = encoder.ask(FRAMES[0], "ball").feat
        together = encoder.ask_all(FRAMES[[0, 0, 1, 0]], ["ball", "big blue box", "ball", "<image>ball"])
        assert alone.shape == (size,)
        for same in (together[0], together[3]):
            np.testing.assert_allclose(same.feat, alone, atol=0.02)
        assert all(np.abs(other.feat - alone).max() > 0.05 for other in together[1:3])


def test_a_model_or_a_layer_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(PolicyUnusable, match="Cannot load"):
        Encoder(SPEC.model_copy(update={"vlm": str(tmp_path)}))
    with pytest.raises(PolicyUnusable, match="2 layers"):
        Encoder(spec_of(tiny_vlms.idefics, tmp_path, layer=3))
    (tmp_path / "clone").mkdir()
    spec = spec_of(tiny_vlms.idefics, tmp_path / "clone")
    next((tmp_path / "clone").rglob("model.safetensors")).write_bytes(POINTER)
    with pytest.raises(PolicyUnusable, match=r"model\.safetensors is a Git LFS pointer"):
        Encoder(spec)


def test_the_server_gives_base_only_with_an_adapter(tmp_path):
    encoder = Encoder(spec_of(tiny_vlms.llava, tmp_path))
    question = {"frame": png(FRAMES[0]), "name": "ball"}
    with served(encoder.ask_all, cache_size=0) as url:
        _, plain = post(url, question)
        encoder.add_adapter(2)
        for name, weights in encoder.adapted.named_parameters():
            if "lora_B" in name:
                weights.data.fill_(0.3)
        _, adapted = post(url, question)
    assert "base" not in plain and adapted["base"] == plain["feat"] != adapted["feat"]
    theirs = torch.frombuffer(bytearray(base64.b64decode(adapted["feat"])), dtype=torch.bfloat16).float()
    assert theirs.tolist() == encoder.ask(FRAMES[0], "ball").feat.tolist()


def test_questions_that_wait_share_a_batch_and_a_repeated_one_is_not_encoded_again():
    batches, busy = [], threading.Event()

    def slow(frames, names):
        answers = first_pixel(batches)(frames, names)
        busy.wait()
        return answers

    batcher = server.Batcher(slow, batch_size=4, cache_size=100)
    with ThreadPoolExecutor(6) as pool:
        asked = [pool.submit(batcher.ask, FRAMES[0], "ball")]
        try:
            wait_until(lambda: batches)
            asked += [pool.submit(batcher.ask, frame, "ball") for frame in FRAMES[1:]]
            wait_until(lambda: batcher._coalescer._waiting.qsize() == 5)
        finally:
            busy.set()  # or a failure would hang the pool
    assert [each.result().feat.tolist() for each in asked] == FRAMES[:, 0, 0].tolist()
    batcher.ask(FRAMES[2], "ball")
    assert batches == [1, 4, 1]
    batcher.ask(FRAMES[2], "box")
    assert len(batches) == 4


def test_servers_share_the_load_and_one_that_is_down_is_passed_over():
    one, other = [], []
    with served(first_pixel(one)) as a, served(first_pixel(other)) as b, closed_port() as port:
        client = FeatureClient([a, b, f"http://127.0.0.1:{port}"], SPEC)
        assert [client.ask(frame, "ball").feat.tolist() for frame in FRAMES] == FRAMES[:, 0, 0].tolist()
        assert len(one) + len(other) == 6 and min(len(one), len(other)) >= 2
        with pytest.raises(PolicyUnusable, match="No feature server"):
            FeatureClient([f"http://127.0.0.1:{port}"], SPEC).ask(FRAMES[0], "ball")
        with pytest.raises(PolicyUnusable, match="has layer -1, and not 2"):
            FeatureClient([a], SPEC.model_copy(update={"layer": 2})).ask(FRAMES[0], "ball")


def test_bad_questions_are_refused_with_their_cause():
    good, key = {"frame": png(FRAMES[0]), "name": "ball"}, {"Authorization": "Api-Key secret"}
    huge = png(np.zeros((3000, 3000), np.uint8))
    with served(first_pixel([]), api_key="secret") as url:
        assert post(url, good)[0] == 401 and post(url, good, **key)[0] == 200
        for body, cause in [
            (b"[" * 5000, "JSON"),
            ({"frame": good["frame"]}, "name"),
            (good | {"frame": "not base64"}, "frame"),
            (good | {"frame": good["frame"][:200]}, "frame"),
            (good | {"frame": huge}, "limit"),
        ]:
            status, reply = post(url, body, **key)
            assert status == 400 and cause in reply["error"]
