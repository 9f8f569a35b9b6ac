"""Each test process gets a home of its own. Its database is the file that run subprocesses open too."""

import atexit
import os
import shutil
import tempfile

from tests import ROOT

os.environ["ROLLYARD_HOME"] = tempfile.mkdtemp(prefix="rollyard-test-")
atexit.register(shutil.rmtree, os.environ["ROLLYARD_HOME"], ignore_errors=True)
os.environ["PYTHONPATH"] = os.pathsep.join(str(ROOT / each) for each in ("", "client", "tests/plugin"))
# pytest's main process gets here first, so its workers share what they compile. Most of it is small.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", os.environ["ROLLYARD_HOME"] + "/jax")
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of hundreds of subprocesses compiles our source anew
os.environ["OMP_NUM_THREADS"] = "1"  # the test processes already fill the cores
os.environ["LP_NUM_THREADS"] = "0"
os.environ["ROLLYARD_PASS_ENV"] = "TOY_*"  # which steer the toy simulator
for variable in ("DATABASE_URL", "CELERY_BROKER_URL", "ROLLYARD_STORAGE", "ROLLYARD_URL", "ROLLYARD_WEBHOOK_URL"):
    os.environ.pop(variable, None)
if server := os.environ.get("ROLLYARD_TEST_POSTGRESQL"):
    os.environ["DATABASE_URL"] = f"{server}/test_{os.getpid()}"

from webapp.settings import *  # noqa: E402, F403
from webapp.settings import DATABASES  # noqa: E402

DATABASES["default"]["TEST"] = {"NAME": DATABASES["default"]["NAME"]}
WHITENOISE_AUTOREFRESH = True  # or each new test client lists every static file
