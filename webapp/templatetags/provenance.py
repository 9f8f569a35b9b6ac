"""Gives pages the code that made a run or a report's results."""

from django import template

from jobs.catalog import provenance
from jobs.models import Report, Run
from webapp.report_code import ReportCode

register = template.Library()


@register.simple_tag
def code_of(run: Run, details: bool = False) -> list[provenance.Recorded]:
    return provenance.of_run(run, details=details)


@register.simple_tag
def code_behind(report: Report) -> ReportCode:
    return ReportCode(report)
