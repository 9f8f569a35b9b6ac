"""Reads a YAML map of parameters as it looks on the screen."""

import re
from typing import Any

import yaml

from rollyard import invisible
from rollyard.invisible import INVISIBLE

_GAP = rf"[ \t{INVISIBLE}]"
# What comes before a line's value (indentation, dashes and a key), and the blanks after it.
_SYNTAX = re.compile(rf"^{_GAP}*(-{_GAP}+)*([\w.]+{_GAP}*:{_GAP}+)?|(?<!{_GAP}){_GAP}+(?=\r?$)")
# With a plain space, this would begin a comment, a quotation or a block.
_AMBIGUOUS = re.compile(rf"[{INVISIBLE}]#(\s|$)|^[{INVISIBLE}]+[\"'#&*!|>]")


def load(text: str) -> Any:
    """Raises ValueError or YAMLError."""
    try:
        return yaml.load(_with_plain_syntax(text), _TextOnlyYaml)
    except yaml.MarkedYAMLError as error:
        lines = text.split("\n")
        for mark in filter(None, (error.problem_mark, error.context_mark)):
            if character := invisible.first_in("".join(lines[mark.line : mark.line + 1])):
                raise ValueError(f"{error}\nLine {mark.line + 1} has {character}.") from error
        raise


def without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    keys = [key for key, _ in pairs]
    if repeated := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"'{repeated[0]}' is given twice")
    return dict(pairs)


def _with_plain_syntax(text: str) -> str:
    typed = text.split("\n")
    lines = [_SYNTAX.sub(lambda found: invisible.plain(found[0]), line) for line in typed]
    for token in yaml.scan("\n".join(lines), _TextOnlyYaml):
        if isinstance(token, yaml.ScalarToken):  # its further lines are text, however much they look like a key
            for number in range(token.start_mark.line + 1, token.end_mark.line + bool(token.end_mark.column)):
                if number < len(typed):
                    start = len(typed[number]) - len(re.sub(f"^{_GAP}*", "", typed[number]))
                    lines[number] = invisible.plain(typed[number][:start]) + typed[number][start:]
    return "\n".join(lines)


class _TextOnlyYaml(yaml.BaseLoader):
    """Leaves values as text for each field's own type to read. YAML itself makes `no` false and `010` eight."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and not key.style:
                _refuse_invisible(invisible.stripped(key.value), key)
        values = without_repeats(self.construct_pairs(node, deep))
        return {key: None if value in ("", "~", "null") else value for key, value in values.items()}

    def construct_scalar(self, node: Any) -> Any:
        text = str(super().construct_scalar(node))
        if node.style:  # quoted, or a block
            return text
        if found := _AMBIGUOUS.search(text):
            _refuse_invisible(found[0], node)
        return invisible.stripped(text)


def _refuse_invisible(text: str, node: yaml.Node) -> None:
    if character := invisible.first_in(text):
        line = node.start_mark.line + 1
        raise ValueError(f"line {line} has {character}. Type a plain space there, or put the value in quotes.")
