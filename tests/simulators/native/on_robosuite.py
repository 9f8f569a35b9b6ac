import robosuite
from peer import EPISODE, integration_state, panda_state, roll_out

cameras = ["agentview", "robot0_eye_in_hand"]
env = robosuite.make(
    "Lift", "Panda", renderer="mujoco", seed=EPISODE["seed"], camera_names=cameras, camera_heights=96, camera_widths=96
)
seen = env.reset()


def request():
    return {
        "observation/image": seen["agentview_image"][::-1],
        "observation/wrist_image": seen["robot0_eye_in_hand_image"][::-1],
        "observation/state": panda_state(seen),
        "prompt": "lift the cube",
    }


def step(action):
    seen.update(env.step(action.tolist())[0])
    return env._check_success(), False


roll_out(request, lambda: integration_state(env.sim.model._model, env.sim.data._data), step, execute=10)
