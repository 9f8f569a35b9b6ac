"""Makes the records of a run that has arrived. Each function is called within one transaction."""

from collections.abc import Mapping
from typing import Any

from django.contrib.auth.models import User
from django.utils import timezone

from jobs.catalog import outputs, provenance
from jobs.catalog.labels import label_new
from jobs.errors import Refused
from jobs.models import Artifact, Checkpoint, DeviceUse, Episode, LogLine, Output, Push, Replay, Run
from jobs.models.checkpoints import ReportedInfo
from jobs.params import EXPERT, STEP_MARK, ZERO
from jobs.push import admission
from jobs.push.admission import Admitted
from jobs.push.description import Description
from jobs.storage import artifacts

_AT_ONCE = 500
_RESULT = ("outcome", "steps", "score", "start_hash", "content_hash")


def create(
    number: int,
    description: Description,
    admitted: Admitted,
    episodes: Mapping[int, Episode],
    user: User,
    stored: Checkpoint | None,
) -> None:
    """`stored` is the checkpoint here that has the run's weights, if there is one."""
    checkpoint = stored or _stand_in(description, user)
    output = Output.objects.select_for_update().filter(kind=Output.CHECKPOINT, name=checkpoint.name).first()
    if output is None or not Checkpoint.objects.filter(pk=checkpoint.pk).exists():
        raise Refused(f"{checkpoint.name} has just been deleted. Push the run again.")
    # Clone and Complete launch these, and the name that it had in its own home may mean other weights here.
    params = admitted.params | {"policy": checkpoint.name, "label": None}
    before, named, after = description.title.partition(f" {description.policy.name} ")
    title = f"{before} {checkpoint.name} {after}" if named else f"Evaluate {checkpoint.name} on {admitted.benchmark}"
    run = Run.objects.create(
        pk=number,
        kind=description.kind,
        variant=admitted.variant,
        title=title[:400],
        params=params,
        status=Run.Status.SUCCEEDED,
        progress=1,
        owner=user,
        reported_by=user.username,
        inputs=[str(output)],
        benchmark=admitted.benchmark,
        split=admitted.split,
        perturb=admitted.perturb,
        checkpoint=checkpoint,
        policy=checkpoint.name,
        succeeded_at=timezone.now(),
    )
    run.needs.add(output)
    label_new(run, description.labels)
    about = {"run": run, "number": description.number, "policy": description.policy.name}
    Push.objects.update_or_create(origin=description.origin, defaults=about | {"finished_at": description.finished_at})
    for place, label in description.failure_labels.items():
        if place in episodes and episodes[place].outcome == "failure":  # the other home's usernames mean nothing here
            episodes[place].label, episodes[place].labelled_by = label, user.username
    _add(run, episodes)
    for place in description.episode_labels.keys() & episodes.keys():
        label_new(episodes[place], description.episode_labels[place])
    _finish(run, description)


def replacements(run: Run, description: Description, episodes: Mapping[int, Episode]) -> dict[int, Episode]:
    """The episodes that take the place of the run's errors. Raises Refused if anything else has changed."""
    known = {(each.task, each.split, each.seed, each.index): each for each in run.episodes.all()}
    earlier = {place: known.get((each.task, each.split, each.seed, each.index)) for place, each in episodes.items()}
    errors = {place for place, each in earlier.items() if each and each.outcome == "error"}
    rules = description.columns.fingerprint, description.columns.execution, len(episodes)
    if rules != (run.fingerprint, run.execution, len(known)) or any(
        getattr(earlier[place], name, None) != getattr(episodes[place], name)
        for place in episodes.keys() - errors
        for name in _RESULT
    ):
        raise Refused(f"This is run {run.pk} on the dashboard, but more than its errors has changed since.")
    return {place: episodes[place] for place in sorted(errors)}


def replace_errors(run_id: int, description: Description, episodes: Mapping[int, Episode], user: User) -> None:
    """As after a retry here, each new episode takes over the notes and tags of the error."""
    if (run := Run.objects.select_for_update().filter(pk=run_id).first()) is None:
        raise Refused(f"Run {run_id} has just been deleted.")
    admission.require_replaceable(run, user)
    errors = run.episodes.filter(outcome="error")
    labels = {(each.task, each.index): (each.notes, list(each.tags.all())) for each in errors.prefetch_related("tags")}
    for with_files in (errors, Replay.objects.filter(episode__in=errors)):
        artifacts.discard(Artifact.kept().filter(path__in=with_files.values("path")))
    errors.delete()
    for episode in episodes.values():
        episode.notes = labels[episode.task, episode.index][0]
    _add(run, episodes)
    for episode in episodes.values():
        episode.tags.add(*labels[episode.task, episode.index][1])
    Push.objects.filter(run=run).update(finished_at=description.finished_at)
    run.log.all().delete()
    run.devices.all().delete()
    _finish(run, description)


def _stand_in(description: Description, user: User) -> Checkpoint:
    """The record of a policy whose weights are not here. Its id keeps its row apart from any other of its name."""
    policy = description.policy
    if policy.weights_hash:
        key = f"weights {policy.weights_hash}"
    elif policy.name in (EXPERT, ZERO) and not policy.address:  # the fingerprint has the version of their code
        key = f"{policy.name} of user {user.pk}"
    else:  # nothing tells whether a server had the same model in two runs
        key = f"run {description.origin}"
    info = ReportedInfo(key=key, weights_hash=policy.weights_hash, name=policy.name)
    if earlier := Checkpoint.objects.filter(info_json__backend=info.backend, info_json__key=key).first():
        return earlier
    printable = "".join(filter(str.isprintable, policy.name.rpartition("://")[2]))
    output = outputs.reserve_version(f"{printable.replace(STEP_MARK, ' at ')[:150].strip()} (pushed)".strip(), None)
    fields = {"bytes": 0, "step": 0, "colour": output.pk, "info_json": info.model_dump(mode="json")}
    return Checkpoint.objects.create(name=output.name, **fields)


def _add(run: Run, episodes: Mapping[int, Episode]) -> None:
    for episode in episodes.values():
        episode.run = run
    Episode.objects.bulk_create(episodes.values(), _AT_ONCE)
    Artifact.objects.bulk_create((Artifact(run=run, path=e.path, bytes=e.bytes) for e in episodes.values()), _AT_ONCE)


def _finish(run: Run, description: Description) -> None:
    LogLine.objects.bulk_create((LogLine(run=run, **dict(line)) for line in description.log), _AT_ONCE)
    uses = (DeviceUse(run=run, **dict(device)) for device in description.devices)
    DeviceUse.objects.bulk_create(uses, _AT_ONCE, ignore_conflicts=True)
    for code in description.provenance:
        provenance.record(run, code.role, code.entry)
    columns: dict[str, Any] = description.columns.model_dump(mode="json")
    columns["preflight"] = [check.model_dump(mode="json", exclude_none=True) for check in description.columns.preflight]
    mismatches = {check.name for check in description.columns.preflight if check.verdict == "mismatch"}
    columns["waived"], now = sorted({*columns["waived"], *mismatches}), timezone.now()
    run.update(**columns, earlier_seconds=description.seconds, finished_at=now, announce_at=now)
    run.refresh_from_db()
    run.update(result=run.spec.finish(run))
