"""Makes a command read and print UTF-8 in any locale, such as the LC_ALL=C of many batch jobs."""

import io
import os
import sys


def use_utf8() -> None:
    """Call it first. Only a new interpreter can change how arguments and file names are read."""
    if sys.getfilesystemencoding() == "ascii" and not sys.flags.utf8_mode:
        os.execve(sys.executable, [sys.executable, "-Xutf8", *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
