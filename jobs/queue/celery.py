"""The Celery app."""

import warnings

from celery import Celery
from celery.exceptions import SecurityWarning
from filelock import FileLock

from jobs.queue.broker import SQLITE_SCHEME, broker_url, sqlite_folder

QUEUE = "rollyard"

_url = broker_url()
_on_sqlite = _url.startswith(SQLITE_SCHEME)

# Its warning about running as root concerns pickled messages, and only JSON is accepted here.
warnings.filterwarnings("ignore", category=SecurityWarning)

app = Celery("rollyard", broker=_url)
app.conf.update(
    task_default_queue=QUEUE,
    accept_content=["json"],
    task_ignore_result=True,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    broker_transport_options={}
    if _on_sqlite
    else {"max_retries": 1, "socket_connect_timeout": 3, "socket_timeout": 10, "health_check_interval": 5},
    worker_enable_remote_control=False,  # cancelling goes through the database
    worker_hijack_root_logger=False,
    worker_prefetch_multiplier=1,
    # A busy worker must not sit on a message that an idle one could take. Only Redis can switch prefetching
    # off. Late acknowledgement does the same on SQLite, but on Redis it would redeliver long runs every hour.
    worker_disable_prefetch=_url.startswith("redis"),
    task_acks_late=_on_sqlite,
)


def declare(queue: str) -> None:
    """On SQLite, two first connections at once would both try to create the tables and the queue."""
    if _on_sqlite:
        with FileLock(sqlite_folder() / "broker.lock"), app.connection_for_write() as connection:
            connection.default_channel.queue_declare(queue)
            connection.default_channel.queue_declare(queue, passive=True)


declare(QUEUE)
