"""Unpacks an untrusted zip."""

import lzma
import shutil
import zipfile
from pathlib import Path

from episodes.formats.sources import SourceError, reading

MAX_FILES = 1_000_000


def is_zip(path: Path) -> bool:
    """Looks at the first bytes, since a truncated zip lacks the end that `zipfile.is_zipfile` looks for."""
    if not path.is_file():
        return False
    with reading(path.name), path.open("rb") as file:
        return file.read(4) in (b"PK\x03\x04", b"PK\x05\x06")


def unpack(archive: Path, target: Path, limit: int) -> None:
    """`limit` is in bytes. Links become plain files, and nothing is written before every name has been checked."""
    try:
        with reading(archive.name), zipfile.ZipFile(archive) as file:
            members = [(member, _parts(archive, member)) for member in file.infolist() if not member.is_dir()]
            target.mkdir(parents=True, exist_ok=True)
            _check_size(archive, [member for member, _ in members], limit, shutil.disk_usage(target).free)
            for member, parts in members:
                if parts and parts[0] != "__MACOSX":
                    _write(file, member, target.joinpath(*parts), f"{'/'.join(parts)} in {archive.name}")
    except zipfile.BadZipFile as error:
        raise SourceError(f"Cannot read {archive.name}: it is cut short or damaged ({error}).") from error


def _check_size(archive: Path, members: list[zipfile.ZipInfo], limit: int, free: int) -> None:
    size = sum(member.file_size for member in members)  # zipfile never yields more than a member declares
    for allowed, bound in ((limit, "the limit (ROLLYARD_IMPORT_LIMIT_GB)"), (free, "the free disk space")):
        if size > allowed:
            raise SourceError(f"{archive.name} unpacks to {size / 1e9:.3g} GB, and {bound} is {allowed / 1e9:.3g} GB.")
    if len(members) > MAX_FILES:
        raise SourceError(f"{archive.name} holds {len(members):,} files, and the limit is {MAX_FILES:,}.")


def _write(file: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path, label: str) -> None:
    if member.flag_bits & 0x1:
        raise SourceError(f"Cannot read {label}: it is protected by a password.")
    with reading(label):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with file.open(member) as packed, path.open("wb") as unpacked:
                shutil.copyfileobj(packed, unpacked, 2**20)
        except (zipfile.BadZipFile, lzma.LZMAError) as error:
            raise ValueError(f"it is damaged ({error})") from error


def _parts(archive: Path, member: zipfile.ZipInfo) -> list[str]:
    name = member.filename
    if not member.flag_bits & 0x800:  # macOS and Linux tools write UTF-8 without saying so
        guess = name.encode("cp437", "replace").decode(errors="replace")
        name = name if "\ufffd" in guess or "?" in guess else guess
    parts = name.replace("\\", "/").split("/")
    if ".." in parts or not parts[0] or parts[0].endswith(":"):
        raise SourceError(f"{archive.name} has an entry that points outside its folder: {name}")
    return [part for part in parts if part not in ("", ".")]
