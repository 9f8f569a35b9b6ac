"""Fills a database with the records of a busy team, without running anything. Needs Django to be set up."""

import base64
import json
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
from django.db import connection, transaction
from django.utils import timezone

from jobs.models import Benchmark, Checkpoint, Dataset, DatasetMember, Episode, LogLine, Run, Tag
from simulators.metaworld.tasks import INSTRUCTIONS

BENCHMARKS, TASKS, EPISODES = 20, 10, 10  # each evaluation has 10 episodes of each of 10 tasks
_COLUMNS = [
    "run_id",
    "task",
    "split",
    "seed",
    "index",
    "start_hash",
    "outcome",
    "score",
    "error",
    "steps",
    "inference_ms",
    "action_change",
    "notes",
]


def fill(checkpoints: int) -> None:
    """Until there are that many, with ten runs and a thousand episodes for each.

    Every checkpoint meets the first benchmark, whose board is thus as long as can be.
    """
    random, tasks = np.random.default_rng(checkpoints), list(INSTRUCTIONS)
    config = Benchmark.objects.get(name="metaworld/reach").config
    benchmarks = [
        Benchmark.objects.get_or_create(
            name=f"suite-{number}",
            simulator="metaworld",
            defaults={
                "config": config,
                "tasks": tasks[2 * number :][:TASKS],
                "metric": "score" if number == 1 else "success",
            },
        )[0]
        for number in range(BENCHMARKS)
    ]
    with transaction.atomic():
        for number in range(Checkpoint.objects.count(), checkpoints):
            if number % 10 == 0:
                dataset = _dataset(f"data-{number}", benchmarks[0], random)
            others = random.choice(np.arange(1, BENCHMARKS), 8, replace=False)
            _policy(f"policy-{number}", dataset, [benchmarks[place] for place in (0, *others)], random)
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":  # as its daemon would have done by now
            cursor.execute("VACUUM ANALYZE")


def begin_some(count: int) -> None:
    """Makes the last evaluations running and queued ones, as on a working day."""
    for place, run in enumerate(Run.objects.filter(kind="evaluate").order_by("-pk")[:count]):
        Run.objects.filter(pk=run.pk).update(status="queued" if place % 2 else "running", finished_at=None)


def _dataset(name: str, benchmark: Benchmark, random: np.random.Generator) -> Dataset:
    run = _run("collect", f"Collect {name}", benchmark=benchmark, policy="expert", split="train")
    _insert(_episodes(run, 0.95, 10 * EPISODES, random))
    counts = dict.fromkeys(benchmark.tasks, 10 * EPISODES)
    dataset = Dataset.objects.create(name=name, run=run, specs={}, episode_count=1000, step_count=1, task_counts=counts)
    members = enumerate(run.episodes.values_list("pk", flat=True))
    DatasetMember.objects.bulk_create(DatasetMember(dataset=dataset, episode_id=pk, position=at) for at, pk in members)
    return dataset


def _policy(name: str, dataset: Dataset, benchmarks: list[Benchmark], random: np.random.Generator) -> None:
    training = _run("train", f"Train {name}", params={"name": name}, dataset=dataset)
    info = json.loads(
        next(Path(__file__).parent.parent.glob("tests/stored_home/storage/runs/2/*/checkpoint.json")).read_bytes()
    )
    info |= {"lineage": {}, "filler": "." * 2000}
    checkpoint = Checkpoint.objects.create(
        name=name, run=training, dataset=dataset, path=name, bytes=1, step=1000, colour=training.pk, info_json=info
    )
    checkpoint.learnt_from.add(dataset)
    skill, picture = (
        random.uniform(0.05, 0.95),
        f"data:image/jpeg;base64,{base64.b64encode(random.bytes(3000)).decode()}",
    )
    for benchmark in benchmarks:
        settings = {"benchmark": benchmark.name, "episodes": EPISODES, "seed": 0, "max_steps": None, "split": "test"}
        run = _run(
            "evaluate",
            f"Evaluate {name} on {benchmark.name}",
            params=settings | {"policy": name, "delay": 0},
            fingerprint={"simulator": "metaworld", "tasks": sorted(benchmark.tasks), "control_dt": 0.0125},
            preflight=[{"name": "Image", "verdict": "ok", "detail": "", "live": picture, "training": picture}] * 2,
            result={"episodes": TASKS * EPISODES, "successes": round(skill * TASKS * EPISODES)},
            benchmark=benchmark,
            checkpoint=checkpoint,
            policy=name,
            split="test",
        )
        _insert(_episodes(run, skill, EPISODES, random))
    LogLine.objects.bulk_create(LogLine(run=run, text=f"Episode {line} has ended") for line in range(100))
    run.episodes.earliest("pk").tags.add(Tag.objects.get_or_create(name="odd")[0])


def _run(kind: str, title: str, **fields: Any) -> Run:
    times = {"started_at": timezone.now() - timedelta(minutes=1), "finished_at": timezone.now()}
    return Run.objects.create(kind=kind, title=title, status="succeeded", progress=1, **{"params": {}} | times | fields)


def _episodes(run: Run, skill: float, per_task: int, random: np.random.Generator) -> Iterator[tuple[Any, ...]]:
    for task in run.benchmark.tasks if run.benchmark else ():
        for index, (luck, mishap) in enumerate(random.random((per_task, 2)).tolist()):
            outcome = "error" if mishap < 0.001 else "success" if luck < skill else "failure"
            score = {"error": None, "success": 1.0}.get(outcome, luck / 2)
            error, steps = "The policy timed out" if outcome == "error" else "", 50 + int(450 * luck)
            start = f"{task}/{run.split}/{index}".ljust(64, "0")
            yield run.pk, task, run.split, 0, index, start, outcome, score, error, steps, 3 + luck, luck, ""


def _insert(rows: Iterator[tuple[Any, ...]]) -> None:
    """In SQL, because building a million model instances would take minutes."""
    model = Episode(path="synthetic", bytes=1, frames=1, cameras=["corner"])
    rest = {
        field.column: field.get_db_prep_save(getattr(model, field.attname), connection)
        for field in Episode._meta.concrete_fields
        if field.column not in ("id", *_COLUMNS)
    }
    names = ", ".join(connection.ops.quote_name(str(name)) for name in (*_COLUMNS, *rest))
    whole = [(*row, *rest.values()) for row in rows]
    with connection.cursor() as cursor:
        if connection.vendor == "postgresql":
            with cursor.copy(f"COPY jobs_episode ({names}) FROM STDIN") as copy:
                for row in whole:
                    copy.write_row(row)
        else:
            cursor.executemany(
                f"INSERT INTO jobs_episode ({names}) VALUES ({', '.join(['%s'] * len(whole[0]))})", whole
            )
