"""Encrypts what must be read again, but must not be readable in a copy of the database."""

from base64 import urlsafe_b64encode

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from django.conf import settings
from django.utils.crypto import salted_hmac


class Undecryptable(ValueError):
    """It was encrypted with another secret or for another purpose, or is too old or damaged."""


def encrypt(text: str, purpose: str) -> str:
    return _cipher(purpose).encrypt(text.encode()).decode()


def decrypt(encrypted: str, purpose: str, max_seconds: int | None = None) -> str:
    try:
        return _cipher(purpose).decrypt(encrypted.encode(), max_seconds).decode()
    except InvalidToken as error:
        raise Undecryptable from error


def _cipher(purpose: str) -> MultiFernet:
    secrets = [settings.SECRET_KEY]
    # What a home encrypted with its own secret stays readable once ROLLYARD_SECRET_KEY is set.
    if settings.SECRET_KEY_FILE.exists():
        secrets.append(settings.SECRET_KEY_FILE.read_text())
    keys = (salted_hmac("rollyard.encryption", purpose, secret, algorithm="sha256") for secret in secrets if secret)
    return MultiFernet(Fernet(urlsafe_b64encode(key.digest())) for key in keys)
