"""Evaluates a policy that runs in this process, on the dashboard's workers."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from typing import Any

from rollyard import provenance
from rollyard.console import say
from rollyard.dashboard import Dashboard, dashboard, retrying
from rollyard.errors import RollyardError
from rollyard.policy import websocket_server
from rollyard.policy.instances import Instances, PolicyFactory
from rollyard.policy.weights import check_for_changes, weights_hash
from rollyard.runs import Run, labels
from rollyard.tunnel import Tunnel

_say_once = cache(say)  # a training evaluates many times
_SENT_TRAITS = ("cameras", "history", "image_size", "connections")


@dataclass(frozen=True)
class Evaluation:
    """The figures that the run's page shows."""

    id: int
    url: str
    policy: str  # the name of this version
    metric: str  # the benchmark's: success, score or return
    value: float | None
    interval: tuple[float, float] | None  # the 95% confidence interval of `value`
    episodes: int
    successes: int
    errors: int

    def __str__(self) -> str:
        shown = "{:.1%}".format if self.metric == "success" else "{:.4g}".format
        value = "unknown" if self.value is None else shown(self.value)
        interval = f" (95% interval {' to '.join(map(shown, self.interval))})" if self.interval else ""
        errors = f", of which {self.errors} ended in an error" if self.errors else ""
        return f"{self.policy}: {self.metric} {value}{interval} over {self.episodes} episodes{errors}. {self.url}"


def evaluate(
    policy: PolicyFactory,
    benchmark: str,
    *,
    name: str | None = None,
    weights: Any = None,
    cameras: Sequence[str] | None = None,
    history: int | None = None,
    image_size: int | None = None,
    repeatable: bool | None = None,
    connections: int | None = None,
    tags: Sequence[str] = (),
    notes: str = "",
    training: tuple[int, int] | None = None,
    **params: Any,
) -> Evaluation:
    """Rolls the policy out on a benchmark, and returns when that is done. Raises RunFailed if the run fails.

    Args:
        policy: A class or a function that makes an object with `reset()` and `act(obs)`.
        benchmark: Its name, such as "metaworld/demo".
        name: Each call makes a new version of this name. The default is the name of the class.
        weights: A hash, a path, a torch module or a dict of arrays. Calls with equal weights share one version.
        cameras: The ones to render for it. The default is all, and `[]` is none.
        history: Gives each array of an observation a leading axis of this many steps, oldest first.
        image_size: Fits each frame into a square of this side.
        repeatable: Promises that the same observations, `obs["seed"]` among them, give the same actions.
        connections: How many instances may be in an episode at once, each on a thread. The default is one.
        training: The id of the training run that it comes from, and the step. `run.evaluate` gives these.
        params: The run's other parameters, such as `episodes`, `seed` and `max_steps`.

    The policy can also declare `cameras`, `history`, `image_size`, `repeatable` and `connections` as attributes.
    """
    traits = {"cameras": cameras, "history": history, "image_size": image_size}
    more = {"repeatable": repeatable, "connections": connections, "tags": tags, "notes": notes, "training": training}
    site = dashboard()
    run = serve_run(site, policy, {"benchmark": benchmark, "name": name, "weights": weights} | traits | more | params)
    figures = retrying(partial(site.get, f"evaluations/{run.id}"))
    figures["interval"] = figures["interval"] and tuple(figures["interval"])
    warnings = figures.pop("warnings")
    result = Evaluation(id=run.id, url=run.url, policy=run.fields["params"]["policy"], **figures)
    say("\n".join([str(result), *warnings]))
    return result


def serve_run(site: Dashboard, policy: PolicyFactory, arguments: Mapping[str, Any], kind: str = "") -> Run:
    """Launches a run on the policy, by default an evaluation, and serves it to its end. Takes those of `evaluate`."""
    params = dict(arguments)
    name, weights, training = (params.pop(each, None) for each in ("name", "weights", "training"))
    given = {each: params.pop(each, None) for each in (*_SENT_TRAITS, "repeatable")}
    labelled, check_weights = labels(params.pop("tags", ()), params.pop("notes", "")), check_for_changes(weights)
    instances = Instances(policy, given, _say_once, check_weights)
    traits = asdict(instances.traits)
    body = {
        "name": instances.name if name is None else name,
        "weights": None if weights is None else weights_hash(weights),
        **{each: traits[each] for each in _SENT_TRAITS},
        "training": training and {"run": training[0], "step": training[1]},
        "params": params,
        "provenance": provenance.capture(),
        **labelled,
        **({"kind": kind} if kind else {}),
    }
    check_weights()
    answer = site.post("evaluations", body)
    run = Run(site, answer["run"])
    say(f"{run.fields['title']}: {run.url}")
    tunnel = Tunnel(site, answer["tunnel"], partial(websocket_server.handle, connect=instances.connect))
    watcher = tunnel.start_thread(partial(run.wait, until=tunnel.stopped))
    try:
        tunnel.serve()
    finally:
        watcher.join(5)  # so that its progress bar is closed
        if run.active:
            _cancel(run)
    return run


def _cancel(run: Run) -> None:
    """The policy is about to go, so nobody could finish the run."""
    try:
        run.cancel()
    except RollyardError as error:
        say(f"Could not cancel run {run.id}. {error}")
