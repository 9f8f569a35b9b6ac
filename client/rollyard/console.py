"""What the client tells its user. It goes to stderr, so that a script's own output stays clean."""

import sys

from tqdm import tqdm


def say(text: str) -> None:
    tqdm.write(f"rollyard: {text}", file=sys.stderr)  # which keeps any progress bar whole


def progress_bar(description: str, total: float | None, unit: str) -> tqdm:
    """In a log file, such as that of a Slurm job, it is drawn only twice a minute."""
    seconds = 0.1 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    style = {"bar_format": "{l_bar}{bar}| [{elapsed}<{remaining}]"} if unit == "%" else {"unit_scale": unit == "B"}
    return tqdm(desc=description, total=total, unit=unit, mininterval=seconds, miniters=0, **style)
