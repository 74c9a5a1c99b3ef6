"""The first screen tells the least comfortable truth."""

import shlex

import pandas as pd
import pytest
from bs4 import BeautifulSoup

from evalkit.report import Report, ranked_warnings
from evalkit.report.data import ReportData
from evalkit.report.page import CHARTS
from evalkit.run import Note, Run
from tests.report.pages import redecided, shown, words
from tests.steps import edit_table

pytestmark = pytest.mark.slow

T4 = {"name": "t4", "variant": "q8_0", "price": "5/month", "capacity": "20/s"}


def header(run):
    return BeautifulSoup(Report(run.study, run).answer().body, "html.parser").header


def tile(run, name):
    return next(each for each in header(run).select(".ek-tiles > div") if each.dt.get_text() == name)


def with_accuracy(run, scores, reach=0.1):
    quality = run.table("quality")
    for variant, value in scores.items():
        delta, spread = value - scores["f16"], reach * (variant != "f16")
        own = (quality["variant"] == variant) & (quality["metric"] == "accuracy")
        figures = [value, value - 0.15, value + 0.1, delta, delta - spread, delta + spread]
        quality.loc[own, ["value", "low", "high", "delta", "delta_low", "delta_high"]] = figures
    edit_table(run, "quality", quality)
    return run


def edit_cost(run, candidate, **columns):
    cost = run.table("cost")
    for column, value in columns.items():
        before = cost[column] if column in cost else [None] * len(cost)
        cost[column] = [
            value if name == candidate else old for name, old in zip(cost["candidate"], before, strict=True)
        ]
    run.write_table("cost", cost)


def test_the_score_on_a_set_with_no_gate_stands_beside_the_loss(copy_of):
    run = with_accuracy(copy_of("usual"), {"f16": 0.8, "q8_0": 0.75})
    score = tile(run, "Accuracy on triage")
    assert words(score) == (
        "Accuracy on triage 0.75 Down from f16's 0.80 That may be chance Range: 0.60 to 0.85 40 items, no gate"
    )
    assert "0.7% worse" in words(score.find_next_sibling())
    assert score["class"] == ["ek-gate-"]


def test_a_sure_loss_that_no_gate_watches_is_amber(copy_of):
    score = tile(with_accuracy(copy_of("usual"), {"f16": 0.8, "q8_0": 0.5}), "Accuracy on triage")
    assert "0.50 Down from f16's 0.80 Unlikely to be chance" in words(score)
    assert score["class"] == ["ek-gate-inconclusive"]


def test_a_winning_reference_shows_how_well_it_does_the_task(copy_of):
    run = with_accuracy(copy_of("failures"), {"f16": 0.3})
    first_screen = shown(redecided(run, {"gates.0.within": "0.1%"}).answer())
    assert "Accuracy on triage 0.30 Range: 0.15 to 0.40 40 items, no gate Quality No loss" in first_screen


def test_of_several_sets_the_worst_gets_the_figure_and_agreement_is_not_called_a_score(copy_of):
    run = with_accuracy(copy_of("usual"), {"f16": 0.8, "q8_0": 0.75})
    quality = run.table("quality")
    triage = quality[quality["set"] == "triage"]
    others = [
        triage.assign(set="tone", value=0.6, delta=-0.3),
        triage.assign(set="chat", metric="f1", value=0.9),
    ]
    edit_table(run, "quality", pd.concat([quality, *others]))
    items = run.records("items")
    run.write_records("items", pd.concat([items, items.assign(set="chat", expected="")]))
    study = run.manifest["study"]
    study["sets"] += [
        {"name": name, "kind": kind, "path": "/data/x.csv"}
        for name, kind in (("chat", "generate"), ("tone", "choice"))
    ]
    run.update_manifest(study=study)
    assert "0.60 Down from f16's 0.90" in words(tile(run, "Accuracy on tone"))
    assert "Accuracy on triage is 0.75 (f16: 0.80). F1 on chat is 0.90, against f16's own answers." in words(
        header(run)
    )


def test_a_study_of_plain_text_admits_that_no_task_was_scored(page_of):
    assert "how well it does your task is unknown" in words(page_of("bulk embeddings").header)
    assert "your task is unknown" not in words(page_of("usual").header)


def test_words_are_explained_where_the_screen_uses_them(page_of):
    explained = words(page_of("usual").select_one("header .ek-glossary"))
    assert explained.startswith("q8_0 is a precision: the model's numbers are kept in about 8 bits each.")
    assert "A replica is" in explained and "Perplexity is" in explained
    assert "Perplexity" not in words(page_of("bulk embeddings").header)
    assert "precision" not in words(page_of("endpoints only").header)
    assert not page_of("offers only").select(".ek-glossary")


def test_a_metric_that_the_first_screen_does_not_use_is_explained_at_its_first_chart(page_of):
    for case, place in (("usual", "answer"), ("only trust passes", "overview")):
        parts = page_of(case).select("header, #overview")
        assert [each["id"] for each in parts if "Perplexity is how" in words(each)] == [place]


@pytest.mark.parametrize(
    ("cause", "figure"), [("weak_reference", "Cannot tell"), ("unmeasured", "Not settled")]
)
def test_a_reference_whose_gate_is_not_settled_never_shows_no_loss(copy_of, cause, figure):
    run = copy_of("failures")
    redecided(run, {"gates.0.within": "0.1%"})
    run.update_manifest(
        study=run.study.dump() | {"gates": [{"set": "text", "metric": "perplexity", "within": "0.1%"}]}
    )
    assert tile(run, "Quality").strong.get_text() == "No loss"
    run.write_table("gates", run.table("gates").assign(verdict="inconclusive", cause=cause))
    assert tile(run, "Quality").strong.get_text() == figure
    assert tile(run, "Quality")["class"] == ["ek-gate-inconclusive"]
    chart = CHARTS["quality"](ReportData(run.study, run))
    assert "f16 and q8_0 are not settled" in chart.sentence
    assert chart.panels[0].rows[0].verdict == "inconclusive"


def test_that_every_measured_variant_missed_comes_before_a_win_on_trust(page_of):
    first = page_of("only trust passes").header
    assert first.h1.get_text() == "All 4 measured variants missed the latency target"
    lead = words(first.select_one(".ek-lead"))
    assert "also missed the quality gate. The fallback, shown below, is to use the hosted API api" in lead
    assert "q4_0" in lead and "q4_k_m" in lead and "q8_0" not in lead
    assert "Closest measured q8_0@vps: Even on an idle replica" in words(first)
    assert "Raise slo.latency_p95" in words(first)


def test_the_command_beside_a_win_on_trust_makes_the_closest_measured_pass(copy_of):
    run = copy_of("only trust passes")
    words_of_command = shlex.split(header(run).code.get_text())
    assert words_of_command[:4] == ["evalkit", "decide", "RUN", "--set"]
    redecided(run, words_of_command[4::2])
    assert run.table("cost").set_index("candidate").at["q8_0@vps", "verdict"] == "pass"


def test_a_variant_that_did_not_run_is_not_said_to_have_missed(copy_of):
    run = copy_of("failures")
    offer = {
        "name": "api",
        "input_price": "1/Mtok",
        "output_price": "1/Mtok",
        "assume": ["quality", "latency"],
    }
    first_screen = shown(redecided(run, {"offers": [offer], "slo.latency_p95": "50ms"}).answer())
    assert "No measured variant is known to pass" in first_screen
    assert "f16 and q8_0 missed the latency target." in first_screen
    assert "q4_k_m and q4_0 did not run." in first_screen


def test_a_win_on_trust_is_green_nowhere(run_of, page_of):
    run, page = run_of("only trust passes"), page_of("only trust passes")
    assert "ek-is-on_trust" in page.header["class"]
    assert [each.dt.get_text() for each in page.select(".ek-gate-trust")] == ["Quality", "Latency"]
    assert not page.select("#candidates .ek-recommended, #candidates .ek-pass")
    assert [row["class"] for row in page.select(".ek-chosen")] == [["ek-chosen", "ek-is-on_trust"]] * 2
    assert all("on trust" in words(row) for row in page.select("#traffic tbody"))
    for name in ("overview", "cost_against_traffic", "five_years"):
        assert "on trust" in words(page.select_one(f"[data-chart={name}]")), name
    data = ReportData(run.study, run)
    plots = [CHARTS[name](data).panels[0] for name in ("overview", "cost_against_traffic")]
    looks = {look for plot in plots for series in plot.series for look in (series.line, series.marker)}
    assert looks & {"ring", "band", "trust_ring", "trust_band"} == {"trust_ring", "trust_band"}


def test_a_declared_capacity_is_trust_too_and_the_cheapest_measured_is_named(copy_of, page_of):
    assert "box declared on trust" in words(page_of("offers only").find(id="candidates"))
    offer = T4 | {"assume": ["quality", "latency"]}
    first_screen = shown(redecided(copy_of("usual"), {"offers": [offer]}).answer())
    assert "On trust: run 1 replica of q8_0 on t4" in first_screen
    assert "Its quality, latency and capacity are taken on trust." in first_screen
    assert "Cheapest measured q8_0@vps passes, at $40 a month." in first_screen


def test_trust_at_other_traffic_is_that_levels_own(copy_of):
    run = copy_of("log")
    curves = run.records("break_even")
    run.write_records(
        "break_even", curves.assign(assumed=["latency" if level > 50 else "" for level in curves["level"]])
    )
    rows = BeautifulSoup(Report(run.study, run).traffic().body, "html.parser").select("tbody")
    assert ["on trust" in words(row) for row in rows] == [False] * 4 + [True]


@pytest.mark.parametrize("target", ["4s", "50ms"])
def test_a_machine_unlike_its_listing_replaces_the_bare_claim_of_a_measurement(copy_of, target):
    run = copy_of("nothing passes")
    overrides = {"machine.catalog": "aws/c7i.large", "slo.latency_p95": target}
    first_screen = shown(redecided(run, overrides).answer())
    sentence = run.table("cost")["hardware_mismatch"].iloc[0]
    assert f"How sure {sentence}" in first_screen
    assert "Its speed was measured" not in first_screen
    assert first_screen.count(sentence) == 1


def test_a_measured_loser_is_told_what_to_relax_though_an_offer_is_unknown(copy_of):
    run = copy_of("nothing passes")
    redecided(run, {"offers": [{"name": "api", "input_price": "1/Mtok", "output_price": "1/Mtok"}]})
    first = header(run)
    assert [words(term) for term in first.select(".ek-terms dt")] == [
        "Why not",
        "What to relax",
        "Not settled",
        "The job",
    ]
    assert first.h1.get_text() == "No candidate is known to pass yet"


def test_failed_requests_stand_beside_the_latency_of_the_rest(copy_of):
    run = copy_of("nothing passes")
    edit_cost(run, "q8_0@vps", latency="pass", errors="fail", error_rate=0.8, failed_gate="errors")
    assert "80% of requests fail" in words(tile(run, "Latency"))
    assert tile(run, "Latency")["class"] == ["ek-gate-fail"]
    assert "q8_0 missed the limit on failed requests." in words(header(run))
    assert "At most 1% may fail or be rejected." in shown(Report(run.study, run).assumptions())


def test_each_figure_of_the_workload_has_its_source(copy_of):
    run, assumed = copy_of("log"), "The log's one day stands for every day."
    sources = {"rate": "from the log day.csv", "input_tokens": "the default", "output_tokens": "the default"}
    traffic = run.decision["traffic"] | {"sources": sources, "assumed": [assumed]}
    run.write_decision(run.decision | {"traffic": traffic})
    report, told = (
        Report(run.study, run),
        f"Rate: from the log day.csv. Tokens in and out: the default. {assumed}",
    )
    assert told in shown(report.answer()) and told in shown(report.assumptions())
    run.write_decision(run.decision | {"warnings": [assumed]})
    assert words(header(run)).count(assumed) == words(header(run).aside).count(assumed) == 1


def test_a_doubt_about_the_winner_comes_first_and_one_about_a_loser_last(tmp_path):
    run = Run(tmp_path)
    places = [("q4", "vps"), ("q4_0", "vps"), ("q4", "big")]
    rows = [{"candidate": f"{name}@{at}", "variant": name, "machine": at, "offer": at} for name, at in places]
    run.write_table("cost", pd.DataFrame(rows))
    losers = [
        "Did not run, and might have won: q4_0@vps.",
        "q4@big: It is slow.",
        "q4_0: it differs from q4.",
        "On big: q4 waited for a core.",
    ]
    everyone = ["The log covers 5 min.", "The reference, q4_0, is itself quantized."]
    winner = ["q4@vps: It may need more replicas.", "q4 waited for a core.", "The price of vps has no date."]
    run.write_decision({"recommended": "q4@vps", "warnings": [*losers[:2], everyone[0], winner[0]]})
    run.set_notes(
        "speed", [Note(text, True) for text in (*losers[2:], everyone[1], *winner)] + [Note("q4: A remark.")]
    )
    assert ranked_warnings(run) == [*winner, *everyone, *losers]


def test_a_doubt_about_the_winner_is_not_folded_away_under_the_losers(copy_of):
    run = copy_of("usual")
    notes = [Note(f"{name} waited for a core.", True) for name in ("f16", "q4_k_m", "q4_0", "q8_0")]
    run.set_notes("speed", [Note("q4_0: the host took 30% of the CPU time.", True), *notes])
    assert words(header(run).select_one(".ek-warnings > ul > li")) == "q8_0 waited for a core."
