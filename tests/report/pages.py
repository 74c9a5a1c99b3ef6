"""Reading a report as its reader does."""

from bs4 import BeautifulSoup

from evalkit.report import Report
from evalkit.stages.cost import run_stage
from evalkit.stages.quality.gates import verdicts_of
from evalkit.study import stored_study


def words(element):
    return " ".join(element.get_text(" ").split())


def shown(section):
    return words(BeautifulSoup(section.body, "html.parser"))


def redecided(run, overrides):
    study = stored_study(run, overrides)
    run.write_table("gates", verdicts_of(study, run))
    run_stage(study, run)
    return Report(study, run)
