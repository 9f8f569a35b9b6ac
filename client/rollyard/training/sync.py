"""Sends the spools that ended processes have left: `python -m rollyard sync`, and each `init`."""

import argparse
from collections.abc import Iterator, Sequence

from rollyard.console import say
from rollyard.dashboard import Dashboard, dashboard
from rollyard.errors import RollyardError, Unreachable
from rollyard.training.sending import Sender, Unwanted, UploadBar
from rollyard.training.spool import Opening, Spool, token_hash

_LAST_BATCH = 2**62
_VANISHED = "Its process vanished before it could finish the run."


def main(program: str, arguments: Sequence[str]) -> int:
    description = "Sends what ended trainings have left in the spool. Exits with 1 if something is still left."
    argparse.ArgumentParser(program, description=description).parse_args(arguments)
    return 0 if sync(dashboard()) else 1


def send_earlier_attempts(site: Dashboard, opening: Opening) -> None:
    """What they left goes first, so that the new attempt's steps follow and replace theirs."""
    resume, job = opening.body["resume"], opening.body["job"]
    for spool in _left_with_this_token(site) if resume or job else ():
        earlier = spool.opening
        same_job = job and earlier.body["job"] and earlier.body["job"]["id"] == job["id"]
        if same_job or (resume and resume in (earlier.body["resume"], earlier.run_id)):
            try:
                Sender(site, spool, late=True).send_all_batches()
            except Unreachable:
                raise
            except RollyardError:
                continue  # `sync_own` comes to it next, and says why


def sync_own(site: Dashboard) -> None:
    """Sends what earlier processes left. Another token's spools may be somebody else's, so those wait for `sync`."""
    for spool in _left_with_this_token(site):
        _sync_one(site, spool)


def sync(site: Dashboard) -> bool:
    """Sends all that earlier processes left for this dashboard. Returns whether nothing is left."""
    outcomes = []
    for spool in Spool.abandoned():
        if spool.opening.url == site.url or spool.opening.token_hash == token_hash(site):
            outcomes.append(_sync_one(site, spool))
        else:
            say(f"{spool.folder} is for another dashboard. To send it, set ROLLYARD_URL to {spool.opening.url}.")
            outcomes.append(False)
    if not outcomes:
        say("There is nothing to send.")
    return all(outcomes)


def _left_with_this_token(site: Dashboard) -> Iterator[Spool]:
    return (spool for spool in Spool.abandoned() if spool.opening.token_hash == token_hash(site))


def _sync_one(site: Dashboard, spool: Spool) -> bool:
    sender, name = Sender(site, spool, late=True), spool.opening.body["name"]
    try:
        sender.send_all_batches()
        end = {"status": "failed", "error": _VANISHED, "seconds": max(0, spool.last_alive - spool.opening.started)}
        sender.send([{"number": _LAST_BATCH, "end": end}])  # which is ignored if it did finish
        for snapshot in spool.snapshots.copy():
            with UploadBar(snapshot.name) as bar:
                sender.upload(snapshot, say, bar.show)
        say(f"Sent the rest of {name}: {sender.url}")
    except (RollyardError, OSError) as error:
        # With another token, this may be another dashboard at the same address.
        if not isinstance(error, Unwanted) or (error.status == 410 and spool.opening.token_hash != token_hash(site)):
            say(f"The rest of {name} stays in {spool.folder}. {error}")
            return False
        say(f"The rest of {name} was dropped. {error}")
    for notice in spool.discard():
        say(notice)
    return True
