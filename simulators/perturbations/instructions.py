"""The factor that changes what a policy is told to do."""

from collections.abc import Sequence

from simulators.perturbations.effect import Effect, Source
from simulators.perturbations.factor import INSTRUCTION, BadCondition, Choice, Input, Level, Testbed
from simulators.perturbations.paraphrasing import paraphrases, plain

ORIGINAL, EMPTY, PARAPHRASE, SWAP = "original", "empty", "paraphrase", "swap"


class _Prompt(Effect):
    def prepare(self, source: Source) -> None:
        if self.level == SWAP:
            self._other = next(source.other_instructions(self.random()), "")
            if not self._other:
                raise BadCondition(f"No other task has a different instruction, so prompt:{SWAP} has none to take")

    def prompt(self, prompt: str) -> str:
        if self.level == PARAPHRASE:
            wordings = paraphrases(prompt)
            return wordings[self.random().integers(len(wordings))]
        return self._other if self.level == SWAP else "" if self.level == EMPTY else prompt


class _Instruction(Choice):
    def grid(self, testbed: Testbed) -> Sequence[Level]:
        return [EMPTY, PARAPHRASE, SWAP] if _can_swap(testbed) else [EMPTY, PARAPHRASE]

    def replaces(self, level: Level) -> Input | None:
        return Input(INSTRUCTION) if level == SWAP else None

    def removes(self, level: Level) -> Input | None:
        return Input(INSTRUCTION) if level == EMPTY else None

    def fitted(self, level: Level, testbed: Testbed) -> Level:
        if level == SWAP and not _can_swap(testbed):
            raise BadCondition(
                f"prompt:{SWAP} takes the instruction of another task, "
                f"and neither {testbed.name} nor its simulator has a task with a different one"
            )
        return level

    def may_still(self, level: Level, camera: str) -> bool:
        return False


def _can_swap(testbed: Testbed) -> bool:
    """An instruction that only the running simulator knows is taken to differ from the others."""
    unknown = set(testbed.tasks) - set(testbed.instructions)
    return len(set(map(plain, testbed.instructions.values()))) + len(unknown) > 1


PROMPT = _Instruction(
    title="Instruction",
    description="The instruction is empty, says the same in other words, or is that of another task.",
    neutral=ORIGINAL,
    phrases={
        ORIGINAL: "With the instruction as it is",
        EMPTY: "With an empty instruction",
        PARAPHRASE: "With the instruction reworded",
        SWAP: "With another task's instruction",
    },
    effect=_Prompt,
)
