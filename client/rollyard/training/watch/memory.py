"""What `watch` remembers of a folder between its starts. It writes nothing there, since trainers refuse a used one."""

import hashlib
import json
import secrets
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rollyard.training.spool import state_folder, write_json
from rollyard.training.watch.folder import Contents, step_in, version_of


@dataclass
class Memory:
    key: str = field(default_factory=lambda: f"watch-{secrets.token_hex(16)}")  # to resume its run with
    run_id: int | None = None
    signatures: dict[str, str] = field(default_factory=dict)  # of each checkpoint's latest version that was taken
    contents: list[str] = field(default_factory=list)  # the hashes of all that were taken
    event_files: list[str] = field(default_factory=list)
    step: int | None = None  # the highest of its checkpoints

    @classmethod
    def of(cls, root: Path) -> "Memory":
        return cls(**json.loads(_file(root).read_text())) if _file(root).exists() else cls()

    def save(self, root: Path) -> None:
        _file(root).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(_file(root), asdict(self))

    def continues_in(self, root: Path, found: Contents) -> bool:
        """False if the folder has been emptied for another training, whose steps must not replace this one's."""
        if not (self.signatures or self.event_files) or any((root / name).exists() for name in self.event_files):
            return True
        for name, signature in self.signatures.items():
            if (version := version_of(root / name)) and version.signature == signature:
                return True
        steps = [step_in(path.name) for path in found.checkpoints]  # a trainer may keep only its latest few
        return bool(steps) and not self.event_files and all(each is None or each > (self.step or 0) for each in steps)


def _file(root: Path) -> Path:
    return state_folder() / "watched" / f"{hashlib.sha256(bytes(root)).hexdigest()[:32]}.json"
