"""What a scheduler sees: exit statuses, the console and the index. The stages are real, and run without kernels."""

import json
from pathlib import Path

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from typer.testing import CliRunner

import evalkit
from evalkit.cli import app
from evalkit.run import Run
from evalkit.stages.quality.stage import apply_gates
from evalkit.workflows import kernel
from evalkit.workflows.strict import objections
from tests.compare.folders import write_run
from tests.mock_server import MockServer
from tests.steps import STEPS, edit_table, unused_port

pytestmark = pytest.mark.slow

HOME = Path("outputs/nightly")
LATEST = str(HOME / "latest")
OFFERS = {"workload": {"rate": "1/s"}, "offers": [{"name": "t4", "price": "100/month", "capacity": "9/s"}]}
NO_WINNER = "offers.t4.spot=true"


@pytest.fixture(autouse=True)
def without_kernels(tmp_path, monkeypatch):
    def execute(notebook, executed, parameters, environment, *_):
        name = notebook.stem.partition("_")[2]
        with monkeypatch.context() as inside:
            for variable, value in environment.items():
                inside.setenv(variable, value)
            stage = evalkit.open_stage(name, **parameters)
            for step in STEPS.get(name, "").split():
                getattr(stage, step)()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(kernel, "execute", execute)
    monkeypatch.setattr("evalkit.report.export", lambda _, run: run.report.write_text("report"))
    monkeypatch.setattr("evalkit.workflows.trends._chart", lambda *_, **__: "")


def invoke(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


def night(study, *words):
    Path("nightly.yaml").write_text(json.dumps(study))
    return invoke("run", "nightly.yaml", *words)


def index():
    page = BeautifulSoup((HOME / "index.html").read_text(), "html.parser")
    return [" ".join(each.text.split()) for each in (page.p, *page.select("tr")[1:])]


def test_a_template_edit_that_ruins_accuracy_exits_with_3_and_the_console_names_the_gate():
    rows = [{"prompt": f"Question {n}?", "reference": "yes" if n % 2 else f"no {n}"} for n in range(28)]
    rows[0]["reference"] = rows[2]["reference"] = "what"
    pd.DataFrame(rows).to_csv("qa.csv", index=False)
    with MockServer(answer="yes", answers={"Riddle": "what"}) as mock:
        study = {
            "variants": [{"name": "prod", "endpoint": mock.url}],
            "sets": [{"kind": "generate", "path": "qa.csv", "metrics": ["exact_match"]}],
            "gates": [{"set": "qa", "metric": "exact_match", "at_least": 0.3}],
        }
        good = night(study, "--only", "quality", "--strict")
        edited = ["--only", "quality", "--set", 'sets.0.template="Riddle: {prompt}"']
        bad = night(study, *edited, "--baseline", LATEST, "--strict")  # no run of these ever becomes `latest`
        alone = night(study, *edited, "--strict")
        down = {"name": "down", "endpoint": f"http://127.0.0.1:{unused_port()}/v1", "launch": "false"}
        broken = night(study | {"variants": [*study["variants"], down]}, *edited, "--strict")
    assert [each.exit_code for each in (good, bad, alone, broken)] == [0, 3, 4, 1]
    assert "regression: prod: exact_match on qa went from 0.5 to 0.07143" in bad.output
    assert "went from pass to fail" in bad.output
    assert "prod fails the quality gate on qa: exact_match on qa is 0.07143" in alone.output
    assert "--strict: No variant passes its quality gates." in alone.output


def test_no_recommendation_exits_with_4_only_if_strict_and_the_index_marks_it():
    assert night(OFFERS, "--strict").exit_code == 0
    assert invoke("decide", LATEST, "--strict").exit_code == 0
    lenient = night(OFFERS, "--set", NO_WINNER)
    assert lenient.exit_code == 0 and "t4 fails the availability gate: A spot machine" in lenient.output
    assert night(OFFERS, "--set", NO_WINNER, "--strict").exit_code == 4
    assert invoke("decide", LATEST, "--strict").exit_code == 4
    top, *rows = index()
    assert "no recommendation: no candidate passes" in top
    assert ["No recommendation" in row for row in rows] == [True, True, False]


def test_a_baseline_that_gives_nothing_to_compare_exits_with_4():
    strictly = ["--baseline", LATEST, "--strict"]
    first, second = night(OFFERS, *strictly), night(OFFERS, *strictly)
    other = night(OFFERS, *strictly, "--set", "workload.rate=2/s")
    assert [each.exit_code for each in (first, second, other)] == [4, 0, 4]
    assert "Nothing could be compared" in other.output and "gave nothing to compare" in other.output


def test_a_gate_is_unjudged_where_a_variant_has_no_figure_or_none_is_settled(tmp_path):
    def unmet(name, margin, *variants, lost=None):
        gates = [{"set": "text", "metric": "perplexity", "within": margin}]
        run = write_run(tmp_path / name, variants=["f16", *variants], gates=gates)
        if lost:
            edit_table(run, "variants", run.table("variants").assign(status=["ok", "ok", "skipped"]))
            edit_table(run, "quality", run.table("quality").query("variant != @lost"))
            apply_gates(evalkit.open_run(run.path).study, run)
        return set(run.table("gates")["cause"].dropna()), objections(run)

    assert unmet("beyond", "2%", "q4_0") == ({"beyond"}, [])
    assert unmet("close", "5%", "q8_0", "q4_k_m") == ({"too_close"}, [])
    assert "could not be judged for q4_k_m." in unmet("only close", "5%", "q4_k_m")[1][0]
    assert "could not be judged for q4_0." in unmet("skipped", "2%", "q8_0", "q4_0", lost="q4_0")[1][0]


@pytest.mark.parametrize(
    "what_if",
    [
        lambda price: invoke("decide", LATEST, "--set", price),
        lambda price: night(OFFERS, "--out", LATEST, "--only", "cost,report", "--set", price),
    ],
    ids=["decide", "run"],
)
def test_a_what_if_passes_for_the_nights_result_neither_in_the_index_nor_as_a_baseline(what_if):
    night(OFFERS)
    night(OFFERS, "--set", "offers.t4.price=200/month", "--baseline", LATEST)
    for price in (10, 20):
        assert what_if(f"offers.t4.price={price}/month").exit_code == 0
    tried = Run(Path(LATEST).resolve())
    assert tried.table("cost")["usd_per_month"].tolist() == [20]
    top, row, _ = index()
    assert "what-if" in top and "Regression in cost." in top
    assert "$200" in row and "what-if, with a change to offers" in row

    after = night(OFFERS, "--set", "offers.t4.price=200/month", "--baseline", LATEST)
    assert after.exit_code == 0 and "still t4 at $200" in after.output and "not that what-if" in after.output
    as_it_stands = invoke("compare", str(tried.path), LATEST)
    assert as_it_stands.exit_code == 3 and "That what-if was compared" in as_it_stands.output


def test_trends_show_each_nights_own_cost_and_break_where_it_had_none(monkeypatch):
    drawn = []
    monkeypatch.setattr("evalkit.workflows.trends._chart", lambda lines, *_, **__: drawn.append(lines[""]))
    for words in ([], ["--set", NO_WINNER], []):
        night(OFFERS, *words)
    invoke("decide", LATEST, "--set", "offers.t4.price=5/month")
    assert [(point.value, point.stretch) for point in drawn[-1]] == [(100, 1), (100, 2)]


def test_deciding_again_is_no_what_if_unless_something_changed_and_a_new_run_ends_it():
    night(OFFERS)
    invoke("decide", LATEST, "--set", "report.texts=false")
    assert "what-if" not in " ".join(index())
    invoke("decide", LATEST, "--set", "workload.scale=20")
    assert "what-if" in index()[0]
    night(OFFERS, "--out", LATEST, "--set", "offers.t4.price=70/month")
    assert "what-if" not in " ".join(index()) and "$70" in index()[1]
