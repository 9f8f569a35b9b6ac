"""The code behind a report's results: that of its evaluations, and of the trainings whose checkpoints they scored."""

from collections import defaultdict
from dataclasses import dataclass

from jobs.catalog import provenance
from jobs.catalog.provenance import Recorded
from jobs.models import Report


@dataclass
class Version:
    stage: str  # Training or Evaluation
    code: Recorded | None  # None stands for the runs that recorded nothing
    runs: list[int]

    @property
    def whose(self) -> str:
        return self.code.title if self.code else "–"

    @property
    def state(self) -> str:
        return self.code.version if self.code else "not recorded"


class ReportCode:
    def __init__(self, report: Report) -> None:
        self._training_of = dict(report.entries.values_list("run", "run__checkpoint__run"))
        trainings = sorted({run for run in self._training_of.values() if run})
        self.runs = [*trainings, *sorted(self._training_of)]
        recorded = provenance.of_runs(self.runs, details=False)
        found: dict[object, Version] = {}
        for run in self.runs:
            stage = "Evaluation" if run in self._training_of else "Training"
            codes: list[Recorded | None] = [*recorded[run]]
            for code in codes or [None]:
                key = stage, code and (code.title, code.commit, code.version)
                if run not in (runs := found.setdefault(key, Version(stage, code, [])).runs)[-1:]:
                    runs.append(run)
        self.versions = list(found.values())

    @property
    def dirty_runs(self) -> list[int]:
        return sorted({run for each in self.versions if each.code and each.code.dirty for run in each.runs})

    def as_text(self) -> list[list[str]]:
        body = [
            [each.stage, each.whose, each.state, (each.code and each.code.remote) or "–", " ".join(map(str, each.runs))]
            for each in self.versions
        ]
        return [["Stage", "Code", "Commit", "Repository", "Runs"], *body]

    def added_to(self, lines: list[list[object]]) -> list[list[object]]:
        """Gives a table that has the column `runs` a last column, `code`."""
        header, *body = lines
        used: dict[int, list[Version]] = defaultdict(list)
        for version in self.versions:
            for run in version.runs:
                used[run].append(version)

        def in_words(runs: object) -> str:
            evaluations = [int(run) for run in str(runs).split()]
            involved = [*filter(None, map(self._training_of.get, evaluations)), *evaluations]
            said = (
                f"{each.stage} by {each.whose}: {each.state}" if each.code else f"{each.stage}: {each.state}"
                for run in involved
                for each in used[run]
            )
            return "; ".join(dict.fromkeys(said))

        return [[*header, "code"], *([*line, in_words(line[header.index("runs")])] for line in body)]
