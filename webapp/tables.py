"""Tables as CSV, Markdown and LaTeX, with every cell kept as plain text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, a bare one would start an optional argument
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "†": r"$\dagger$",
    "‡": r"$\ddagger$",
    "§": r"\S{}",
    "¶": r"\P{}",
    "–": "--",
    "−": "$-$",
}


def to_csv(rows: Iterable[Sequence[object]]) -> str:
    """Text that a spreadsheet would take for a formula gets a leading apostrophe."""
    output = io.StringIO()
    for row in rows:
        risky = [isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) for cell in row]
        csv.writer(output).writerow(f"'{cell}" if risk else cell for cell, risk in zip(row, risky, strict=True))
    return output.getvalue()


def to_markdown(rows: Sequence[Sequence[str]], notes: Sequence[str], *, numbers: bool = True) -> str:
    def plain(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(text.splitlines()))

    header, *body = (f"| {' | '.join(map(plain, row))} |" for row in rows)
    rule = f"|:--|{('--:|' if numbers else ':--|') * (len(rows[0]) - 1)}"
    return "\n\n".join(["\n".join([header, rule, *body]), *map(plain, notes)]) + "\n"


def to_latex_comments(rows: Sequence[Sequence[str]]) -> str:
    """A line break in a cell would end its comment."""
    return "".join(f"% {' '.join(' | '.join(row).split())}\n" for row in rows)


def to_latex(rows: Sequence[Sequence[str]], caption: str) -> str:
    def plain(text: str) -> str:
        return "".join(_LATEX.get(character, character) for character in text)

    header, *body = (f"    {' & '.join(map(plain, row))} \\\\" for row in rows)
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"  \centering",
        rf"  \begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}",
        r"    \toprule",
        header,
        r"    \midrule",
        *body,
        r"    \bottomrule",
        r"  \end{tabular}",
        rf"  \caption{{{plain(caption)}}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
