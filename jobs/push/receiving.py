"""Receives a bundle in parts, and turns it into a run. Nothing is visible before the one transaction that does so."""

import shutil
from collections.abc import Mapping
from contextlib import closing
from datetime import timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.utils import timezone

from jobs.errors import BadParameters, Refused
from jobs.models import Episode, Push, PushUpload, Run
from jobs.push import admission, committing, identity, unpacking
from jobs.push.description import Description, Header
from jobs.storage import incoming, paths, storage
from jobs.storage.incoming import Parts
from jobs.storage.locks import exclusive
from rollyard.pushing import Outcome

_BUNDLE = "bundle.zip"
_WAIT_SECONDS = 1.0  # within one request
_TOUCH_EVERY = timedelta(minutes=10)


def begin(header: Header, size: int, sha256: str, user: User) -> PushUpload:
    """Returns the user's unfinished upload of this bundle, however far it has come, or else a new one."""
    if size > settings.IMPORT_LIMIT_BYTES:
        limit = f"{settings.IMPORT_LIMIT_BYTES / 1e9:g} GB"
        raise BadParameters({"bytes": f"A pushed run may have {limit}. ROLLYARD_IMPORT_LIMIT_GB sets that limit."})
    incoming.collect_abandoned()
    same = {"owner": user, "origin": header.origin, "bytes": size, "sha256": sha256, "finished": False}
    upload = PushUpload.objects.filter(**same).order_by("pk").first() or PushUpload.objects.create(**same)
    PushUpload.objects.filter(pk=upload.pk).update(touched_at=timezone.now())
    Arrival(upload).require_room(more=size)  # which it takes once more when it is unpacked
    return upload


def receive(upload: PushUpload, offset: int, part: bytes) -> int:
    """Returns how many bytes have arrived, which is where the next part must begin."""
    if offset + len(part) > upload.bytes:
        raise BadParameters({"offset": f"This part reaches past the {upload.bytes:,} bytes of the bundle."})
    if upload.touched_at < timezone.now() - _TOUCH_EVERY:
        PushUpload.objects.filter(pk=upload.pk).update(touched_at=timezone.now())
    return Arrival(upload).append(0, offset, part)


def finish(upload: PushUpload, user: User) -> bool:
    """Makes the run, if all has arrived. Returns True while that is under way: then call it again."""
    if upload.finished:
        return False
    working = Arrival(upload, user).store(_WAIT_SECONDS) is None
    upload.refresh_from_db()
    return working and not upload.finished


class Arrival(Parts):
    def __init__(self, upload: PushUpload, user: User | None = None) -> None:
        files = [{"name": _BUNDLE, "bytes": upload.bytes, "sha256": upload.sha256}]
        super().__init__(upload.token, files, finished=upload.finished)
        self._upload, self._user, self._unpacked = upload, user, self._folder / "episodes"
        self._row = PushUpload.objects.filter(pk=upload.pk, finished=False)

    def _store(self) -> bool:
        with closing(connection), exclusive(f"push-{self._upload.origin[:2]}"):  # one at a time for each run
            if (upload := self._row.first()) is None:
                return True
            if not self._is_sound(_BUNDLE, upload.bytes, upload.sha256):
                return False
            for stored in incoming.stored_by(upload):  # by an attempt that was cut short
                storage().delete_folder(stored)
            if self._unpacked.exists():
                shutil.rmtree(self._unpacked)
            try:
                self._take()
            except (BadParameters, Refused) as error:
                incoming.end_push(self._row, refusal=str(error).replace("\0", ""))
            self.clear()
            return True

    def _take(self) -> None:
        assert self._user is not None
        with unpacking.opened(self._file(_BUNDLE)) as bundle:
            description = unpacking.description_in(bundle)
            if description.origin != self._upload.origin:
                raise Refused("The bundle holds another run than its header says.")
            if admission.present(description):
                return self._end(Outcome.PRESENT)
            admitted = admission.admit(description, self._user)
            episodes = unpacking.episodes_in(bundle, description, admitted, self._unpacked)
        if earlier := Run.objects.filter(push__origin=description.origin).first():
            return self._replace_errors(earlier, description, episodes, self._user)
        policy = description.policy
        stored = identity.checkpoint_with(policy.weights_hash, policy.name) if policy.weights_hash else None
        self._put(number := _unused_run_number(), episodes)
        with exclusive("pushed-policies"), transaction.atomic():  # or two runs of new weights would each make a row
            self._end(Outcome.CREATED)
            committing.create(number, description, admitted, episodes, self._user, stored)
        return None

    def _replace_errors(self, run: Run, description: Description, episodes: Mapping[int, Episode], user: User) -> None:
        new = committing.replacements(run, description, episodes)
        for place in episodes.keys() - new.keys():
            shutil.rmtree(self._unpacked / str(place))
        self._put(run.pk, new)
        with transaction.atomic():
            self._end(Outcome.UPDATED)
            committing.replace_errors(run.pk, description, new, user)

    def _put(self, number: int, episodes: Mapping[int, Episode]) -> None:
        self._row.update(run_number=number)  # first, so that tidying leaves the folder alone
        storage().put_folder(self._unpacked, path := paths.upload_folder(number, self._upload.token))
        for place, episode in episodes.items():
            episode.path = f"{path}/{place}"

    def _end(self, outcome: Outcome) -> None:
        if not self._row.update(finished=True, outcome=outcome.value, touched_at=timezone.now()):
            raise Refused("This upload was abandoned. Push the run again.")


def run_of(upload: PushUpload) -> Run | None:
    return push.run if (push := Push.objects.filter(origin=upload.origin).first()) else None


@transaction.atomic
def _unused_run_number() -> int:
    """Its files must be stored before the run exists, in a folder that is named by its id. No id is given twice."""
    number = Run.objects.create(params={}).pk
    Run.objects.filter(pk=number).delete()
    return number
