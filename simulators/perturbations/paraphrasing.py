"""Says an instruction in other words."""


def plain(instruction: str) -> str:
    """Without the case, spacing and full stop that do not tell two instructions apart."""
    return " ".join(instruction.lower().split()).rstrip(".!")


def paraphrases(instruction: str) -> list[str]:
    return [f"your task is this: {instruction}"]
