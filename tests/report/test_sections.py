import base64
import re
import subprocess
import sys
from xml.etree import ElementTree

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from evalkit.report import Report, Results
from evalkit.report.data import ReportData
from evalkit.report.markup import part
from evalkit.report.page import CHARTS
from evalkit.report.sections.first_screen import first_screen
from evalkit.report.sections.latency import timed_latencies
from evalkit.run import Note
from evalkit.stages.cost import what_if
from evalkit.study import stored_study
from tests.report.pages import redecided, shown, words
from tests.report.runs import CASES, HOSTILE, PROMPT, USUAL, write_run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES)
def test_every_kind_of_run_gets_a_whole_page_with_no_raw_blanks(report_of, page_of, case):
    page = page_of(case)
    text = " ".join(words(each) for each in page.select("header, section"))
    assert not re.search(r"\b(nan|NaN|inf|None)\b|<NA>", text.replace("Hardware None", ""))
    assert report_of(case).stat().st_size < 2_000_000
    assert [link["href"][1:] for link in page.select("nav a")] == [
        each["id"] for each in page.select("header, section")
    ]
    for section in page.select("section"):
        assert len(words(section)) > len(words(section.h2)) + 20
    for figure in page.select("figure"):
        assert words(figure.figcaption).endswith(".")
        assert figure.img["alt"]


@pytest.mark.parametrize(
    ("case", "said"),
    [
        (
            "usual",
            [
                "Run 2 replicas of q8_0 on vps, for $40 a month",
                "Small-135M at 2 requests a second (3 at the peak), with 128 tokens in and 32 out",
                "0.7% worse Perplexity, against f16 Range: +0.3 to +1.1% Gate: within 2%",
                "For 95% of requests Simulated at the peak Target: 4 s",
                "How sure Its speed was measured",
                "Runner-up f16@vps, at $80 a month",
                "Worth measuring q8_0@t4 is estimated at",
            ],
        ),
        (
            "offers only",
            [
                "On trust: use the hosted API api, for about $101 a month",
                "Not judged",
                "box, at $365 a month",
            ],
        ),
        ("endpoints only", ["of ours on box", "for want of a price: theirs"]),
        (
            "bulk embeddings",
            ["of q4_k_m on vps", "2M items within 8 hours, every week", "Deadline: 8 h", "0.9949"],
        ),
        ("log", ["with 100 tokens in and 20 out on average"]),
        ("failures", ["This could change the answer Did not run, and might have won:"]),
        (
            "nothing passes",
            ["No candidate passes", "q8_0@vps comes closest", "What to relax Raise slo.latency_p95"],
        ),
        (
            "no prices",
            ["Run 2 replicas of q8_0 on the measured machine It", "cost was not compared", "cost Unknown"],
        ),
        ("two machines", ["Run 2 replicas of q8_0 on vps", "Runner-up q8_0@big, at $45 a month"]),
    ],
)
def test_the_first_screen_gives_the_decision(page_of, case, said):
    first_screen = words(page_of(case).header)
    assert [phrase for phrase in said if phrase not in first_screen] == []


def test_an_unsettled_gate_is_not_a_pass_and_says_what_settling_it_would_save(copy_of):
    run = copy_of("failures")
    first_screen = shown(redecided(run, {"gates.0.within": "0.8%"}).answer())
    assert "of f16 on vps" in first_screen
    assert "No loss It is the reference" in first_screen
    assert "Cheaper if confirmed q8_0@vps, at $40 a month. Its quality is not settled." in first_screen

    first_screen = shown(redecided(run, {"gates.0.within": "0.8%", "slo": {"latency_p95": "0.8s"}}).answer())
    assert "No candidate is known to pass yet" in first_screen
    assert "What would settle it" in first_screen


def test_a_run_in_which_every_variant_failed_shows_no_figure_at_all(tmp_path):
    run = Results(write_run(tmp_path, lost=dict.fromkeys(USUAL, ("failed", "It aborted."))).path)
    first_screen = shown(Report(run.study, run).answer())
    assert "It did not run: It aborted." in first_screen
    assert "$" not in first_screen
    assert run.figures == []


def test_business_hours_are_told_as_the_study_gives_them(copy_of):
    first_screen = shown(redecided(copy_of("offers only"), {"workload.hours_per_week": 42}).answer())
    assert "1 request a second (3 at the peak) for 42 hours a week" in first_screen


def test_a_stages_warning_reaches_the_first_screen(copy_of):
    run = copy_of("log")
    run.set_notes("speed", [Note("The host took 30% of the CPU.", warning=True), Note("A mere remark.")])
    first_screen = shown(Report(run.study, run).answer())
    assert "The host took 30%" in first_screen
    assert "A mere remark" not in first_screen


def test_sections_follow_what_the_run_has(page_of):
    def sections(case):
        return [each["id"] for each in page_of(case).select("section")]

    assert sections("offers only") == [
        "overview",
        "candidates",
        "traffic",
        "five_years",
        "method",
        "assumptions",
        "repeat",
    ]
    assert {"sweeps", "deployment"} <= set(sections("bulk embeddings"))
    assert not {"changed_answers"} & set(sections("bulk embeddings"))
    assert not {"sweeps", "deployment"} & set(sections("nothing passes"))
    assert "deployment" not in sections("endpoints only")
    assert "five_years" not in sections("no prices")
    assert "The log has 3,000 requests" in words(page_of("log").find(id="traffic"))


def test_each_candidate_has_its_verdict_and_reason_and_a_lost_one_no_cost(run_of, page_of):
    rows = [words(row) for row in page_of("failures").select_one("#candidates table").select("tbody")]
    table = run_of("failures").table("cost")
    assert all(
        row.startswith(name) and reason in row
        for row, name, reason in zip(rows, table["candidate"], table["reason"], strict=True)
    )
    assert "recommended $40" in rows[0]
    assert "unknown" in rows[-1]
    assert "$" not in rows[-1]


def test_a_merged_run_keeps_each_machines_figures_apart(page_of):
    page = page_of("two machines")
    assert "q8_0@big serves the most, at 10.6 requests a second, and f16@vps the fewest, at 1.60" in words(
        page.find(id="throughput")
    )
    assert [words(name) for name in page.select("#materials dt")] == ["vps", "big"]


def test_a_figure_from_another_machine_says_so(page_of):
    row = next(words(row) for row in page_of("usual").select("#candidates tbody") if "q8_0@t4" in words(row))
    assert "estimated" in row
    assert "+0.7% on vps" in row


def test_an_offer_that_was_not_run_on_shows_the_score_that_failed_it(copy_of):
    run = copy_of("two machines")
    quality = run.table("quality")
    on_big = quality.eval("variant == 'q8_0' and machine == 'big' and metric == 'perplexity'")
    quality.loc[on_big, ["value", "delta", "delta_low", "delta_high"]] = [21.01, 1.91, 1.7, 2.1]
    run.write_table("quality", quality)
    t4 = {"name": "t4", "variant": "q8_0", "price": "5/month", "capacity": "20/s"}
    rows = shown(redecided(run, {"offers": [*CASES["two machines"]["offers"], t4]}).candidates())
    assert re.search(r"q8_0@t4 declared fail on quality [^@]* \+10\.0% on big", rows)


def test_a_pass_on_trust_is_told_as_one(run_of, page_of):
    run = run_of("usual")
    assert "api declared on trust" in words(page_of("usual").find(id="candidates"))
    assert "pass every gate (1 on trust)" in words(page_of("usual").find(id="overview"))
    for price, place in (("0.001/Mtok", ".ek-lead"), ("0.25/Mtok", ".ek-terms")):
        study = stored_study(run, {"offers.api.input_price": "0.001/Mtok", "offers.api.output_price": price})
        page = BeautifulSoup(
            part("answer", first_screen(ReportData(study, run, what_if(study, run)))), "html.parser"
        )
        assert "Its quality and latency are taken on trust." in words(page.select_one(place))


def test_single_requests_are_not_passed_off_as_a_load_test(copy_of):
    run = copy_of("log")
    assert "in load tests of" in shown(Report(run.study, run).answer())
    compared = run.records("predicted_against_measured")
    run.write_records("predicted_against_measured", compared.assign(scenario="single", held_out=False))
    assert "which no load test checked" in shown(Report(run.study, run).answer())
    sentence = CHARTS["predicted_against_measured"](ReportData(run.study, run)).sentence
    assert sentence.startswith("No load test gave a figure for f16 and q8_0.")
    assert "not fitted on" not in sentence


def test_the_share_that_is_too_long_is_beside_the_answer_also_when_nothing_passes(copy_of):
    run = copy_of("log")
    log = run.records("traffic")
    log.loc[::10, "input_tokens"] = 100_000
    run.write_records("traffic", log)
    for overrides, headline in (
        ({"slo.error_rate": "20%"}, "Run 1 replica"),
        ({}, "missed the limit on failed requests"),
    ):
        first_screen = shown(redecided(run, overrides).answer())
        assert headline in first_screen
        assert "10% of requests are longer than its context" in first_screen
        assert "10% of requests fail" in first_screen


def test_an_overloaded_test_is_not_told_as_a_short_one(copy_of):
    run = copy_of("log")
    speed = run.table("speed")
    peak = speed.eval("variant == 'f16' and scenario == 'peak' and metric == 'latency_ms_p95'")
    speed.loc[peak, "value"], speed.loc[peak, "note"] = None, "requests were left unfinished"
    behind = speed[peak].assign(metric="unfinished_rate", value=0.08, note=None)
    run.write_table("speed", pd.concat([speed, behind]))
    rows = BeautifulSoup(timed_latencies(ReportData(run.study, run)), "html.parser").select("tbody")
    row = next(words(row) for row in rows if words(row).startswith("f16 peak load"))
    assert (row.count("unfinished"), row.endswith("8% unfinished")) == (2, True)


def test_rows_that_were_dropped_or_cut_are_counted(page_of):
    assert "Dropped 1 row." in words(page_of("log").find(id="traffic"))
    assert "triage, q8_0: 3 of 40 inputs were truncated." in words(page_of("log").find(id="quality"))


def test_a_comparison_that_found_nothing_is_on_the_page_too(copy_of):
    run = copy_of("offers only")
    run.set_notes("baseline", [Note("No regression against last night.")])
    assert "No regression against last night." in shown(Report(run.study, run).repeat())


def test_names_and_texts_stay_text(page_of):
    page = page_of("twelve hostile names")
    names = [name.get_text() for name in page.select("#materials .ek-name")]
    assert names == HOSTILE
    assert page.select_one(".ek-prompt").get_text() == PROMPT
    assert page.title.get_text().startswith("<b>$study$</b>")
    assert ["hacked" in script.get_text() for script in page.select("script")] == [False]
    assert not page.select("[onerror]")
    picture = base64.b64decode(page.select_one("[data-chart=sizes] img")["src"].partition(",")[2])
    labels = {text.text for text in ElementTree.fromstring(picture).iter("{http://www.w3.org/2000/svg}text")}
    assert set(HOSTILE[1:8]) <= labels


def test_without_texts_nothing_from_the_users_data_is_left(run_of, report_of, copy_of):
    def secrets(file):
        return set(re.findall(r"SECRET-\w+", file.read_text(encoding="utf-8")))

    assert secrets(report_of("failures")) == {
        f"SECRET-{kind}" for kind in ("PROMPT", "ANSWER", "ECHO", "COLUMN", "SYSTEM")
    }
    run = copy_of("failures")
    report = Report(stored_study(run, {"report.texts": False}), run)
    assert secrets(report.save()) == set()
    assert "q8_0 on triage 4 of 40 4 0" in shown(report.changed_answers())
    assert "--set workload.rate=1/s" in shown(report.repeat())


def test_a_failover_drill_and_the_cost_of_http_are_shown(copy_of):
    run = copy_of("endpoints only")
    rows = [
        ("failover", "recovery_s", 4.21),
        ("failover", "requests_lost", 7),
        ("single", "http_overhead_ms", 3.1),
    ]
    drill = pd.DataFrame(rows, columns=["scenario", "metric", "value"]).assign(variant="ours", machine="vps")
    run.write_table("speed", pd.concat([run.table("speed"), drill]))
    report = Report(run.study, run)
    assert "Time to recover Requests lost ours 4.2 s 7" in shown(report.cold_start())
    assert "ours: HTTP adds 3.1 ms" in shown(report.latency())


def test_importing_the_report_loads_no_model_and_no_plotting():
    heavy = ["torch", "llama_cpp", "transformers", "aiohttp", "matplotlib", "nbconvert"]
    code = f"import sys, evalkit.report; print([name for name in {heavy} if name in sys.modules])"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "[]\n"
    )
