"""Episodes as one table, in which each row also says which policy it was and how that was trained."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import product
from numbers import Integral
from typing import TYPE_CHECKING, Any, Protocol, overload

from rollyard.console import progress_bar
from rollyard.dashboard import Dashboard, dashboard, retrying
from rollyard.extras import import_extra
from rollyard.training.config import flattened

if TYPE_CHECKING:
    import pandas

    from rollyard.notebook.cache import CachedRecording

Row = dict[str, Any]
Names = str | Iterable[str] | None

_PAGE = 2000
_MAY_BE_EMPTY = ("outcome", "split", "error", "stage", "cause", "perturb", "label", "labelled_by")
# Each column, with its type in pandas where pandas would guess wrong from missing values or from no rows.
_COLUMNS = {
    "id": "int64",
    "run": "int64",
    "policy": None,
    "step": "Int64",
    "benchmark": None,
    "task": None,
    "split": None,
    "seed": "Int64",
    "index": "int64",
    "sample": "int64",
    "outcome": None,
    "success": "boolean",
    "score": "float64",
    "total_reward": "float64",
    "steps": "int64",
    "stage": None,
    "cause": None,
    "cause_step": "Int64",
    "perturb": None,
    "label": None,
    "labelled_by": None,
    "tags": "object",
    "notes": None,
    "error": None,
    "solved_at_reset": "bool",
    "inference_ms": "float64",
    "kind": None,
    "params": "object",
    "archived": "bool",
    "created_at": "datetime64[ns, UTC]",
    "url": None,
    "training": "Int64",
    "config": "object",
}


class HasId(Protocol):
    """What `launch`, `evaluate` and `init` return."""

    @property
    def id(self) -> int | None: ...


class EpisodeTable(Sequence[Row]):
    """Its rows are dicts, oldest first. A slice of it is a table too."""

    def __init__(self, site: Dashboard, rows: list[Row], recording_keys: dict[int, str]) -> None:
        self._site, self._rows, self._recording_keys = site, rows, recording_keys

    def __repr__(self) -> str:
        return f"<{len(self)} episodes from {len({row['run'] for row in self._rows})} runs>"

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "EpisodeTable": ...
    def __getitem__(self, index: int | slice) -> "Row | EpisodeTable":
        if isinstance(index, slice):
            return EpisodeTable(self._site, self._rows[index], self._recording_keys)
        return self._rows[index]

    def to_pandas(self) -> "pandas.DataFrame":
        """Besides `config`, each of its settings has a column, such as `config.optimizer.lr`."""
        library = import_extra("pandas", "pandas")
        columns = {name: library.Series([row[name] for row in self._rows], dtype=kind) for name, kind in self._types()}
        configs = {row["run"]: row["config"] for row in self._rows}
        settings = {run: dict(flattened(config, "config.")) for run, config in configs.items()}
        for name in sorted({name for each in settings.values() for name in each}):
            values = [settings[row["run"]].get(name) for row in self._rows]
            columns[name] = library.Series(values, dtype=_type_with_gaps(values))
        return library.DataFrame(columns)

    def recording(self, episode_id: int) -> "CachedRecording":
        """The recording of the row with this `id`. Each of its files is downloaded when it is first read."""
        from rollyard.notebook.cache import CachedRecording  # which imports pyarrow

        if episode_id not in self._recording_keys:
            raise KeyError(f"This table has no episode with the id {episode_id}. Give a row's id, not its position.")
        return CachedRecording(self._site, int(episode_id), self._recording_keys[episode_id])

    def _types(self) -> Iterator[tuple[str, str | None]]:
        return ((name, kind if self._rows else kind or "object") for name, kind in _COLUMNS.items())


def episodes(
    run: int | HasId | Iterable[int | HasId] | None = None,
    *,
    policy: Names = None,
    benchmark: Names = None,
    task: Names = None,
    outcome: Names = None,
    tag: Names = None,
    split: Names = None,
    dataset: Names = None,
    stage: Names = None,
    cause: Names = None,
    perturb: Names = None,
    label: Names = None,
) -> EpisodeTable:
    """The episodes that pass every filter. A filter is one value, or a list of which any may match.

    Args:
        run: An id, or what `launch`, `evaluate` or `init` returned. A training gives its checkpoints' episodes.
        policy: The whole name of one version, such as "gru@30".
        outcome: "success", "failure" or "error".
        tag: It may be on the episode, its run, its checkpoint or that one's training.
        stage: The furthest stage that it reached. Here and in `cause`, `perturb` and `label`, "" means none.
        perturb: A condition, or "any". Without it, perturbed episodes come only with their own run or dataset.
    """
    site = dashboard()
    names = {"policy": policy, "benchmark": benchmark, "task": task, "outcome": outcome, "tag": tag}
    names |= {"split": split, "dataset": dataset, "stage": stage, "cause": cause, "perturb": perturb, "label": label}
    choices: dict[str, list[Any]] = {name: _listed(name, each) for name, each in names.items() if each is not None}
    if run is not None:
        choices["run"] = [_run_id(each) for each in _listed("run", run)]
    found, runs = list[Row](), dict[int, Row]()
    for values in product(*choices.values()):
        for page in _pages(site, dict(zip(choices, values, strict=True))):
            found += page["episodes"]
            runs |= {each["id"]: each for each in page["runs"]}
    # An error that was retried between two pages has come twice, and the later episode replaces it.
    found.sort(key=lambda each: each["id"])
    latest = {each["item_id"] or -each["id"]: each for each in found}.values()
    rows = [_row(site, each, runs[each["run_id"]]) for each in sorted(latest, key=lambda each: each["id"])]
    return EpisodeTable(site, rows, {each["id"]: each["recording_key"] for each in latest})


def _listed(name: str, given: Any) -> list[Any]:
    values = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    if name != "run" and (wrong := [each for each in values if not isinstance(each, str)]):
        raise TypeError(f"{name} takes a name or a list of names, not {wrong[0]!r}.")
    return values


def _run_id(run: Any) -> int:
    number = getattr(run, "id", run)
    if isinstance(number, bool) or not isinstance(number, Integral):
        raise TypeError(f"run takes the id of a run, or a run that has one, not {run!r}.")
    return int(number)


def _pages(site: Dashboard, filters: dict[str, Any]) -> Iterator[dict[str, Any]]:
    fetch = partial(site.get, "episode-table", **filters, limit=_PAGE)
    yield (page := fetch())  # tried once, so that a wrong address is said at once
    if page["next"] is None:
        return
    with progress_bar("Listing episodes", page["count"], "episode") as bar:
        bar.update(len(page["episodes"]))
        while page["next"] is not None:
            yield (page := retrying(partial(fetch, after=page["next"])))
            bar.update(len(page["episodes"]))


def _row(site: Dashboard, episode: dict[str, Any], run: dict[str, Any]) -> Row:
    derived = {
        **{name: episode.get(name) or None for name in _MAY_BE_EMPTY},
        "run": run["id"],
        "success": episode["outcome"] == "success" if episode["outcome"] else None,
        "tags": sorted({*episode["tags"], *run["tags"]}),
        "created_at": datetime.fromisoformat(episode["created_at"].replace("Z", "+00:00")),  # Python 3.10 reads no Z
        "url": site.link(f"/episodes/{episode['id']}/"),
    }
    fields = run | episode | derived
    return {name: fields.get(name) for name in _COLUMNS}  # a dashboard may be older than this client


def _type_with_gaps(values: list[Any]) -> str | None:
    """Where some rows lack a whole number, pandas would make floats of the rest, and round a large seed."""
    present = [each for each in values if each is not None]
    if len(present) == len(values) or any(type(each) is not int for each in present):
        return None
    return "Int64" if all(abs(each) < 2**63 for each in present) else "object"
