"""Says an instruction in other words: those of paraphrases.toml, or else by rules that keep its meaning."""

import re
import tomllib
from functools import cache
from pathlib import Path

_CLAUSE = r"(?:^|(?<=\band )|(?<=\bthen )|(?<=, ))"  # where a command's verb stands
_THING = r"(?= (?:the|an?|it|them|both|all|each)\b)"
_SOMEWHERE = (
    r"(?=(?:(?! and (?:put|place|then)\b).)* (?:in|into|on|onto|under|inside|to|between) (?:the|an?|top|its?)\b)"
)
_RULES = {
    rf"{_CLAUSE}put{_THING}{_SOMEWHERE}": "place",
    rf"{_CLAUSE}place{_THING}{_SOMEWHERE}": "put",
    rf"{_CLAUSE}pick up{_THING}": "lift",
    rf"{_CLAUSE}grasp{_THING}": "grip",
    rf"{_CLAUSE}turn(?= o(?:n|ff) (?:the|an?)\b)": "switch",
    rf"{_CLAUSE}rotate{_THING}": "turn",
    rf"{_CLAUSE}close{_THING}": "shut",
    rf"{_CLAUSE}open(?= (?:the|an?)\b)": "open up",
    rf"{_CLAUSE}press(?= (?:the|an?|all) buttons?\b)": "push",
    rf"{_CLAUSE}push(?= (?:the|an?|all) buttons?\b)": "press",
    rf"{_CLAUSE}push(?= the \w+ to the\b)": "slide",
    rf"{_CLAUSE}stack(?= the\b.* on the\b)": "pile",
    rf"{_CLAUSE}move(?= to (?:the|an?)\b)": "go",
    r"\bnext to(?= (?:the|an?)\b)": "beside",
}
_ANY_RULE = re.compile("|".join(f"({pattern})" for pattern in _RULES), re.IGNORECASE)


def plain(instruction: str) -> str:
    """Without the case, spacing and full stop that do not tell two instructions apart."""
    return " ".join(instruction.lower().split()).rstrip(".!")


def paraphrases(instruction: str) -> list[str]:
    """At least one. Where no rule fits, as in another language, only a "please" is added."""
    if written := _written().get(plain(instruction)):
        return written
    reworded = _ANY_RULE.sub(_synonym, instruction)
    if reworded != instruction or not instruction.strip():
        return [reworded]
    return [f"{instruction.rstrip('.! ')}, please"]


def _synonym(found: re.Match[str]) -> str:
    word = list(_RULES.values())[(found.lastindex or 1) - 1]
    return word.capitalize() if found[0][0].isupper() else word


@cache
def _written() -> dict[str, list[str]]:
    return tomllib.loads(Path(__file__).with_name("paraphrases.toml").read_text("utf-8"))
