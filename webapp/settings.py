"""Settings. docs/operations.md lists the environment variables."""

import hashlib
import importlib.util
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import dj_database_url
from django.core.exceptions import ImproperlyConfigured
from filelock import FileLock

BASE_DIR = Path(__file__).resolve().parent.parent
# A wheel carries templates and static files inside the package; a checkout has them beside it.
_ASSETS = BASE_DIR / "webapp" if (BASE_DIR / "webapp" / "templates").is_dir() else BASE_DIR

ROLLYARD_HOME = Path(os.environ.get("ROLLYARD_HOME") or "~/.rollyard").expanduser().resolve()
ROLLYARD_HOME.mkdir(mode=0o700, parents=True, exist_ok=True)
# Tidying deletes what it finds in there, so it is never a folder that holds other things.
SCRATCH = Path(os.environ.get("ROLLYARD_SCRATCH_IN") or ROLLYARD_HOME).expanduser().resolve() / "scratch"
SECRET_KEY_FILE = ROLLYARD_HOME / "secret_key"


def _secret_key() -> str:
    with FileLock(ROLLYARD_HOME / "secret_key.lock"):
        if not SECRET_KEY_FILE.exists():
            SECRET_KEY_FILE.touch(mode=0o600)
        if not SECRET_KEY_FILE.read_text():
            SECRET_KEY_FILE.write_text(secrets.token_urlsafe(50))
        return SECRET_KEY_FILE.read_text()


def _matching(variable: str, pattern: str, expected: str) -> str:
    """Empty if it is not set. The value may be a secret, so no error shows it."""
    if (text := os.environ.get(variable, "").strip()) and not re.fullmatch(pattern, text):
        raise ImproperlyConfigured(f"{variable} should be {expected}.")
    return text


def _gigabytes(variable: str, default: str) -> int:
    text = os.environ.get(variable) or default
    if not re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", text):
        raise ImproperlyConfigured(f"{variable} should be a number of gigabytes, not '{text}'.")
    return round(float(text) * 1e9)


IMPORT_LIMIT_BYTES = _gigabytes("ROLLYARD_IMPORT_LIMIT_GB", "50")  # of an upload, and of what a zip unpacks to
CHECKPOINT_LIMIT_BYTES = _gigabytes("ROLLYARD_CHECKPOINT_LIMIT_GB", "100")  # of one that a client uploads

CACHE_LIMIT_BYTES = _gigabytes("ROLLYARD_CACHE_GB", "50")  # of this host's copies from a bucket
# Without a heartbeat for this long, a worker loses its claims.
SILENT_SECONDS = int(_matching("ROLLYARD_SILENT_SECONDS", r"[3-9]|[1-9][0-9]{1,4}", "a whole number from 3") or 60)
WEBHOOK_URL = _matching("ROLLYARD_WEBHOOK_URL", r"https?://\S+", "an http:// or https:// address")
WEBHOOK_SECRET = os.environ.get("ROLLYARD_WEBHOOK_SECRET", "")

SECRET_KEY = _matching("ROLLYARD_SECRET_KEY", r".{50,}", "at least 50 random characters") or _secret_key()
DEBUG = False
_SITE = r"https?://[\w.-]+(:[0-9]{1,5})?/?"
PUBLIC_URL = _matching("ROLLYARD_URL", _SITE, "like https://rollyard.example.org").rstrip("/")
INTERNAL_URL = _matching("ROLLYARD_INTERNAL_URL", _SITE, "like http://web:8000").rstrip("/")  # as a worker reaches it
ALLOWED_HOSTS = ["localhost", "127.0.0.1", "[::1]", *filter(None, [urlsplit(PUBLIC_URL).hostname])]
CSRF_TRUSTED_ORIGINS = [PUBLIC_URL] if PUBLIC_URL else []
BEHIND_TLS = PUBLIC_URL.startswith("https://")
SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = SECURE_SSL_REDIRECT = BEHIND_TLS
SECURE_HSTS_SECONDS = 365 * 24 * 3600 if BEHIND_TLS else 0
# These ask for HSTS on subdomains and for preloading, which would bind a lab's other sites and is hard to undo.
SILENCED_SYSTEM_CHECKS = ["security.W005", "security.W021"]
SECURE_REDIRECT_EXEMPT = [r"^healthz$"]
AUTH_PASSWORD_VALIDATORS: list[dict[str, Any]] = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 12}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.humanize",
    "django.contrib.messages",
    "django.contrib.sessions",
    "django.contrib.staticfiles",
    "django_htmx",
    "jobs",
    "webapp",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "webapp.views.problems.FullDisk",
    "webapp.submissions.SubmitOnce",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "webapp.access.SignInRequired",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "webapp.access.ContentSecurityPolicy",
    "webapp.views.problems.ExplainWrongMethod",
]
ROOT_URLCONF = "webapp.urls"
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_ASSETS / "templates"],
        "OPTIONS": {
            "loaders": [("django.template.loaders.cached.Loader", ["webapp.template_loader.Loader"])],
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
                "webapp.access.role_context",
                "webapp.unsent.refused_context",
            ],
            "builtins": [
                "django.contrib.humanize.templatetags.humanize",
                "django.templatetags.static",
                "webapp.templatetags.display",
            ],
        },
    }
]

DATABASES: dict[str, Any] = {
    "default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ROLLYARD_HOME / "rollyard.sqlite3"}
}
DATABASE_FILE = ROLLYARD_HOME / "database.json"  # says where `rollyard move_database` has put the records
_database_url = os.environ.get("DATABASE_URL")
if not _database_url and DATABASE_FILE.exists():
    _database_url = json.loads(DATABASE_FILE.read_bytes())["url"]
if _database_url:
    try:
        DATABASES["default"] = dj_database_url.parse(_database_url)
    except ValueError as error:
        raise ImproperlyConfigured("DATABASE_URL must look like postgres://user:password@host/name") from error
if DATABASES["default"]["ENGINE"].endswith("sqlite3"):
    DATABASES["default"]["OPTIONS"] = {
        # A deferred transaction that later writes can fail at once, whatever the timeout.
        "transaction_mode": "IMMEDIATE",
        "timeout": 60,
        # Files are deleted after a commit, so a power cut must not undo that commit.
        "init_command": "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL",
    }
if DATABASES["default"]["ENGINE"].endswith("postgresql"):
    DATABASES["default"]["OPTIONS"] = {
        # A host that is cut off must neither wait for ever, nor keep a run's row locked.
        "connect_timeout": 10,
        "keepalives_idle": 10,
        "tcp_user_timeout": 1000 * SILENT_SECONDS,
        "options": f"-c tcp_keepalives_idle=5 -c tcp_keepalives_interval=2 -c tcp_user_timeout={1000 * SILENT_SECONDS}",
        **DATABASES["default"].get("OPTIONS", {}),
    }
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

_storage = _matching("ROLLYARD_STORAGE", r"s3://[\w.-]+(/[\w.-]+)*/?|[/~].*", "a full path, or s3://bucket/prefix")
STORAGE_IS_SHARED = bool(_storage)
STORAGE_URL = _storage.rstrip("/") if _storage.startswith("s3://") else ""
MEDIA_ROOT = Path(_storage).expanduser().resolve() if _storage and not STORAGE_URL else ROLLYARD_HOME / "storage"
MEDIA_URL = "/storage/"  # no route: files are served by views that check the sign-in
STATIC_URL = "/static/"
_plotly = importlib.util.find_spec("plotly")  # its wheel holds plotly.js, so no CDN is needed
STATICFILES_DIRS: list[Any] = [_ASSETS / "static"]
if _plotly and _plotly.origin:
    STATICFILES_DIRS.append(("plotly", Path(_plotly.origin).parent / "package_data"))
WHITENOISE_USE_FINDERS = True

CSRF_FAILURE_VIEW = "webapp.views.unsent.csrf_failure"
LOGIN_URL = "sign_in"
LOGIN_REDIRECT_URL = "home"
LOGOUT_REDIRECT_URL = "sign_in"
PASSWORD_RESET_TIMEOUT = 24 * 3600  # also how long a sign-in link lasts
# Browsers share cookies between ports, so two homes on one host need different names.
_home_tag = hashlib.sha256((PUBLIC_URL or str(ROLLYARD_HOME)).encode()).hexdigest()[:8]
SESSION_COOKIE_NAME = f"rollyard_{_home_tag}"
CSRF_COOKIE_NAME = f"rollyard_csrf_{_home_tag}"
MESSAGE_STORAGE = "django.contrib.messages.storage.session.SessionStorage"

USE_I18N = False
USE_TZ = True
TIME_ZONE = "UTC"
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"plain": {"format": "%(levelname)s %(name)s: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "plain"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {"django.request": {"level": "ERROR"}, "waitress.queue": {"level": "ERROR"}},
}
