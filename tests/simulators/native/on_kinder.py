import kinder
from peer import EPISODE, padded, roll_out

kinder.register_all_environments()
env = kinder.make(f"kinder/{EPISODE['task']}-v0", render_mode="rgb_array")
vectors = [env.reset(seed=EPISODE["seed"])[0]]


def request():
    state = env.observation_space.devectorize(vectors[-1])
    seen = {"observation.state": state[state.get_object_from_name("robot")], "prompt": EPISODE["prompt"]}
    if "2D" in EPISODE["task"]:
        return seen | {"observation.base_0_rgb": padded(env.render())}
    frames = env.unwrapped._object_centric_env.render_all_cameras()
    return seen | {
        "observation.base_0_rgb": padded(frames["base"]),
        "observation.right_wrist_0_rgb": padded(frames["overview"]),
    }


def step(action):
    vector, _, terminated, _, _ = env.step(action)
    vectors.append(vector)
    return terminated, False


roll_out(request, lambda: vectors[-1], step, execute=8)
