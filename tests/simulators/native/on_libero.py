import os
import pickle
import zipfile

from libero.libero import get_libero_path
from libero.libero.envs import OffScreenRenderEnv
from peer import EPISODE, integration_state, padded, panda_state, roll_out

name = EPISODE["file"]
env = OffScreenRenderEnv(
    bddl_file_name=os.path.join(get_libero_path("bddl_files"), f"{name}.bddl"), camera_heights=256, camera_widths=256
)
with zipfile.ZipFile(os.path.join(get_libero_path("init_states"), f"{name}.pruned_init")) as archive:
    # The pinned package's own file, which it reads with torch.load.
    starts = pickle.loads(archive.read(next(each for each in archive.namelist() if each.endswith("data.pkl"))))  # noqa: S301
env.seed(EPISODE["seed"] % 2**32)
env.reset()
seen = env.set_init_state(starts[EPISODE["index"]])
for _ in range(10):
    seen = env.step([0.0] * 6 + [-1.0])[0]


def request():
    return {
        "observation/image": padded(seen["agentview_image"][::-1, ::-1]),
        "observation/wrist_image": padded(seen["robot0_eye_in_hand_image"][::-1, ::-1]),
        "observation/state": panda_state(seen),
        "prompt": os.path.basename(name).replace("_", " "),
    }


def step(action):
    now, _, done, _ = env.step(action.tolist())
    seen.update(now)
    return done, False


roll_out(request, lambda: integration_state(env.sim.model._model, env.sim.data._data), step, execute=5)
