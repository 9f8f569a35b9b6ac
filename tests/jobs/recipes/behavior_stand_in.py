"""Stands in for BEHAVIOR's evaluator: its arguments, protocol and result files, with none of Rollyard's code.

A goal has four predicates. Predicate i holds if the last action's value i is above the instance's index.
"""

import argparse
import json
import sys
import urllib.request
from pathlib import Path

import av
import numpy as np
from openpi_client import msgpack_numpy
from websockets.sync.client import connect

LINKS = {"zed_link": 40, "left_realsense_link": 120, "right_realsense_link": 200}


def observation(step, batched):
    seen = {
        f"robot_r1::robot_r1:{link}:Camera:0::rgb": np.full((32, 32, 4), [red, step, 0, 255], np.uint8)
        for link, red in LINKS.items()
    }
    seen |= {"robot_r1::proprio": np.arange(256, dtype=np.float32) + step, "task_id": np.array([7])}
    seen["robot_r1::cam_rel_poses"] = np.zeros(21, np.float32)
    return {key: value[None] for key, value in seen.items()} if batched else seen


def write_result(output, results, name, score, steps, /, **more):
    for folder in (results, "videos"):
        (output / folder).mkdir(parents=True, exist_ok=True)
    with av.open(str(output / f"videos/{name}.mp4"), "w") as video:
        stream = video.add_stream("libx264", 30, width=96, height=64)
        for step in range(steps):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((64, 96, 3), 20 * step % 256, np.uint8))))
        video.mux(stream.encode())
    result = {
        "q_score": {"final": score},
        "time": {"simulator_steps": steps, "simulator_time": steps / 30, "normalized_time": 0.5},
        "agent_distance": {"base": 0.0, "left": 1.5, "right": 2.0},
        "normalized_agent_distance": {"base": float("inf"), "left": 1.0, "right": 1.0},
    }
    (output / f"{results}/{name}.json").write_text(json.dumps(result | more))


def roll_out(task, index, host, port, output, steps, new_form):
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{host}:{port}/healthz").status == 200
    )
    with connect(f"ws://{host}:{port}", proxy=None, max_size=None) as server:
        msgpack_numpy.unpackb(server.recv())
        for _ in range(2):
            server.send(msgpack_numpy.packb({"reset": True}))
        for step in range(steps):
            server.send(msgpack_numpy.packb(observation(step, new_form)))
            action = msgpack_numpy.unpackb(server.recv())["action"]
            assert action.shape == ((1, 23) if new_form else (23,))
    score = float(np.mean(action.ravel()[:4] > index))
    more = {"task": task, "instance_id": 240 + index, "rollout_id": 0, "steps": steps, "success": score == 1}
    write_result(
        Path(output),
        "json" if new_form else "metrics",
        f"{task}_{240 + index}_0",
        score,
        steps,
        **more if new_form else {},
    )


def main():
    if "policy=websocket" in sys.argv:
        given = dict(argument.split("=", 1) for argument in sys.argv[1:])
        (index,) = json.loads(given["eval_instance_ids"])
        where = given["model.host"], given["model.port"], given["log_path"]
        return roll_out(given["task.name"], index, *where, int(given.get("max_steps", 10)), new_form=False)
    parser = argparse.ArgumentParser()
    for name in ("--task-name", "--host", "--port", "--output-dir", "--env-wrapper"):
        parser.add_argument(name, required=True)
    parser.add_argument("--instance-indices", type=int)
    parser.add_argument("--max-steps", type=int, default=10)
    parser.add_argument("--write-video", action="store_true", required=True)
    args = parser.parse_args()
    assert args.task_name != "no_such_task", "Got invalid task name"
    return roll_out(
        args.task_name, args.instance_indices, args.host, args.port, args.output_dir, args.max_steps, new_form=True
    )


if __name__ == "__main__":
    main()
