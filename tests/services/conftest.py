import shutil

import pytest

from evalkit.run import Run
from evalkit.stages.cost.chain import budget
from evalkit.stages.cost.stage import outcomes_of
from evalkit.study import build_study
from evalkit.study.services import service_content
from tests.cost.runs import ENCODER, study_of, write_run


@pytest.fixture(scope="session")
def _measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("services")
    write_run(folder / "query", {"q8_0": 0.05}, shape=ENCODER)
    write_run(folder / "rewrite", {"q8_0": 1.0})
    write_run(folder / "answer", {"q8_0": 1.0, "q4_0": 0.5}, {"q4_0": "fail"})
    return folder


@pytest.fixture
def planned(_measured, tmp_path):
    """The decision for a chain of services whose step costs are known, and its rows by service."""
    folder = shutil.copytree(_measured, tmp_path / "services")
    lengths = {
        "query": {"input_tokens": 16, "output_tokens": 0},
        "rewrite": {"input_tokens": 64, "output_tokens": 16},
        "answer": {"input_tokens": 128, "output_tokens": 32},
    }

    def plan(chain, rate, own=None, **keys):
        names = [link if isinstance(link, str) else link["service"] for link in chain] + list(own or ())
        services = {
            name: study_of(["q8_0", "q4_0"] if name == "answer" else ["q8_0"], workload=lengths[name]).dump()
            | (own or {}).get(name, {})
            for name in names
        }
        whole = build_study({"services": services, "chain": chain, "workload": {"rate": rate}} | keys)
        outcomes = {
            name: outcomes_of(build_study(service_content(whole, name)), Run(folder / name)) for name in names
        }
        decided = budget.decide(whole, outcomes, {})
        return decided, {row.service: row for row in decided.services}

    return plan
