"""Runs the LIBERO example of an OpenPI checkout with its own defaults, on the first episode of some tasks."""

import gc
import json
import runpy
import sys
from unittest import mock

import watching
from libero.libero import benchmark

checkout, port, seeds, result = sys.argv[1:]
sys.path.append(f"{checkout}/packages/openpi-client/src")
example = runpy.run_path(f"{checkout}/examples/libero/main.py")
episodes = watching.libero(example["Args"].replan_steps)

for task, seed in json.loads(seeds).items():
    gc.collect()  # an old GL context that is freed later takes the new one's objects with it
    name, number = f"libero_{task}".split("-")
    suite = benchmark.get_benchmark_dict()[name]()
    suite.tasks, suite.n_tasks = [suite.tasks[int(number)]], 1
    settings = {"task_suite_name": name, "num_trials_per_task": 1, "seed": seed, "video_out_path": f"{result}.videos"}
    with (
        mock.patch.object(benchmark, "get_benchmark_dict", return_value={name: mock.Mock(return_value=suite)}),
        mock.patch("imageio.mimwrite"),
    ):
        example["eval_libero"](example["Args"](host="127.0.0.1", port=int(port), **settings))
episodes.save(result)
