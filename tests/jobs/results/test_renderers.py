"""Frames of different renderers differ slightly, so a table that mixes them says so."""

from jobs.models import Benchmark, Report
from tests.support.synthetic import evaluation

MESA, NEWER_MESA, NVIDIA = "llvmpipe (LLVM 15.0.6, 256 bits)", "llvmpipe (LLVM 19.1.7, 512 bits)", "NVIDIA L4/PCIe/SSE2"


def test_a_board_a_comparison_and_a_report_say_which_rows_had_which_renderer(records, member):
    first = evaluation("a", "SSF", renderers=[MESA])
    evaluation("b", "SFF", renderers=[NEWER_MESA]), evaluation("stored-earlier", "FFF")
    board = f"/leaderboards/{Benchmark.objects.get(runs=first).pk}/"
    assert "Different renderers" not in member.get(board).text

    other = evaluation("c", "SSS", renderers=[NVIDIA])
    assert "NVIDIA L4 for c; llvmpipe for a, b." in member.get(board).text
    said = "NVIDIA L4 for c; llvmpipe for a."
    assert said in member.get(f"/compare/?run={first.pk}&run={other.pk}").text
    report = Report.objects.create(name="Table")
    for run in (first, other):
        report.entries.create(run=run, method=run.policy)
    assert said in member.get(f"/reports/{report.pk}/").text
