"""The result of a stress test, as its run stores it."""

from typing import Literal

from pydantic import BaseModel

from jobs.models import Run

# In the order in which they are shown.
Kind = Literal["floor", "weakness", "errors", "ignored", "gain", "reliance", "untold", "control", "unclear", "harmless"]


class Tally(BaseModel):
    """The episodes of the control, or of one condition."""

    perturb: str = ""
    episodes: int = 0
    successes: int = 0
    errors: int = 0
    value: float | None = None  # the metric's mean, without the errors
    cause: str = ""  # the commonest: of the control's failures, or of a condition's new ones
    cause_count: int = 0
    expert: "Tally | None" = None  # the expert's on the same episodes, where physics changes

    @property
    def counted(self) -> int:
        return self.episodes - self.errors


class Outcome(Tally):
    """One condition against the control."""

    factor: str = ""
    level: float | str = ""
    pairs: int = 0  # in which neither episode ended in an error
    new_failures: int = 0
    drop: float | None = None  # control − condition, over the pairs. For success it is a fraction
    interval: tuple[float, float] | None = None  # of the drop. It and the p-value are corrected
    p_value: float = 1.0
    significant: bool = False


class Finding(BaseModel):
    kind: Kind
    text: str
    detail: str = ""
    perturb: str = ""  # the condition that shows it, if one does
    factor: str = ""
    level: float | str | None = None

    @property
    def leads(self) -> bool:
        """The others only say that nothing was found."""
        return self.kind not in ("unclear", "harmless")

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


class Change(BaseModel):
    """This policy against that of an earlier stress test, in the control or under one condition."""

    perturb: str
    phrase: str
    pairs: int
    before: float  # the metric's mean over the pairs
    after: float
    interval: tuple[float, float] | None  # of after − before. It and the p-value are corrected
    p_value: float
    significant: bool
    earlier_drop: float | None  # where the earlier test found a weakness

    @property
    def gain(self) -> float:
        return self.after - self.before

    @property
    def won_back(self) -> float | None:
        """The share of the earlier drop. A gain that may be chance wins nothing back."""
        return self.gain / self.earlier_drop if self.earlier_drop and self.significant and self.gain > 0 else None


class Beside(BaseModel):
    run: int  # the earlier stress test
    policy: str = ""
    obstacle: str = ""  # why the two could not be compared
    changes: list[Change] = []
    untested: list[str] = []  # the earlier test's weaknesses for which this one has no pairs

    @property
    def notable(self) -> list[Change]:
        """The largest gain first."""
        found = (each for each in self.changes if not each.perturb or each.significant or each.earlier_drop)
        return sorted(found, key=lambda change: -change.gain)


class StressResult(BaseModel):
    metric: str
    episodes: int  # the policy's, with those that were reused
    errors: int
    reused: int = 0  # of the control's episodes
    reused_from: int | None = None  # a run
    control: Tally
    conditions: list[Outcome]
    findings: list[Finding] = []  # worst first
    beside: Beside | None = None

    @property
    def highlights(self) -> list[Finding]:
        """For a summary of a few lines."""
        return [*self.weaknesses[:3], *(finding for finding in self.findings if finding.kind == "ignored")]

    @property
    def weaknesses(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind == "weakness"]


def result_of(run: Run) -> StressResult | None:
    """None until the run has succeeded."""
    return StressResult.model_validate(run.result) if run.status == Run.Status.SUCCEEDED else None


def findings_of(run: Run) -> list[Finding]:
    """Worst first. A weakness has the `kind` "weakness", with its `factor` and `level`."""
    return result.findings if (result := result_of(run)) else []
