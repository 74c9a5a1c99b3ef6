"""The speed stage, on the tiny model and on servers with known timings."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from evalkit.core import host
from evalkit.runtimes.endpoint import ENDPOINT
from evalkit.runtimes.engine import Engine, EngineSettings
from evalkit.runtimes.llamacpp import LLAMA_CPP
from evalkit.runtimes.protocols import Request, Timing, Trial
from evalkit.stages.cost import what_if
from evalkit.stages.speed import caveats, scenarios, servers, tables, telemetry
from evalkit.stages.speed.load_profile import LoadProfile, Prompts
from evalkit.stages.speed.measurement import Ending, Measurement, Result, RoundState
from evalkit.study import stored_study
from tests.mock_server import MockServer
from tests.runtimes.test_engine import Sleeper
from tests.steps import DOCS, figure, notes, take, unused_port

pytestmark = pytest.mark.slow

WORKLOAD = {"rate": "20/s", "peak": "40/s", "input_tokens": 24, "output_tokens": 6}


@pytest.fixture(scope="module")
def run(tiny_gguf, tmp_path_factory):
    study = {"model": str(tiny_gguf), "variants": ["q8_0"], "sets": [DOCS], "workload": WORKLOAD}
    return take(tmp_path_factory.mktemp("run"), "speed", **study, speed={"budget": "6s", "watts": 50})


def test_every_scenario_is_measured_at_the_workloads_exact_lengths(run):
    speed, requests = run.table("speed"), run.records("requests")
    assert {"single", "expected", "peak", "bulk", "cold_start", "concurrency_sweep"} <= set(speed["scenario"])
    timed = requests[requests["scenario"].isin(["single", "bulk", "peak"]) & (requests["status"] == "ok")]
    assert set(timed["input_tokens"]) == {24} and set(timed["output_tokens"]) == {6}
    assert (timed["tokenize_ms"] < timed["ttft_ms"]).all() and (timed["ttft_ms"] < timed["latency_ms"]).all()
    for metric in ("ttft_ms_p50", "tpot_ms_p50", "latency_ms_p50", "decode_tokens_per_s"):
        assert figure(speed, variant="q8_0", scenario="single", metric=metric) > 0


def test_every_prompt_token_is_really_evaluated(run):
    requests, steps = (
        run.records(name).query("scenario == 'bulk' and variant == 'f16'") for name in ("requests", "steps")
    )
    assert 24 * (requests["status"] == "ok").sum() <= steps["prefill_tokens"].sum() <= 24 * len(requests)
    assert steps["decode_seqs"].max() == 4


def test_a_probe_reads_prompts_beside_running_answers():
    model = Sleeper()
    engine = Engine(model, EngineSettings(4, 100), lambda text: [1] * len(text), model, clock=model.clock)
    single = engine.serve([Request("x", 1, 2)] * 3, concurrency=1, send_s=9, limit_s=9)
    arrivals_s, outputs = scenarios.joining(single, 4)
    mixed = engine.serve(
        [Request("x", 1, outputs, at) for at in arrivals_s], concurrency=None, send_s=9, limit_s=9
    )
    assert any(step["prefill_seqs"] and step["decode_seqs"] for step in mixed.steps)


def test_the_memory_estimate_is_near_the_peak_and_energy_says_where_it_is_from(run):
    speed = run.table("speed")
    peak = figure(speed, variant="f16", metric="peak_memory_bytes")
    assert figure(run.records("engines"), "estimated_memory_bytes", variant="f16") == pytest.approx(
        peak, rel=0.3
    )
    readable = bool(telemetry.read(gpus=0).cpu_joules)
    assert figure(speed, "evidence", variant="f16", metric="energy_j_per_request") == (
        "measured" if readable else "declared"
    )


def test_a_variant_that_will_not_fit_is_skipped_with_the_numbers(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setattr("evalkit.stages.speed.stage.room_bytes", lambda *_: 10**6)
    variants = take(tmp_path, "speed", model=str(tiny_gguf), variants=["f16"], sets=[DOCS]).table("variants")
    assert (
        variants["status"][0] == "skipped"
        and "kv cache" in variants["error"][0]
        and "1 MB is usable" in variants["error"][0]
    )


def test_a_log_gives_the_lengths_and_what_exceeds_the_context_is_shown_beside_the_answer(tiny_gguf, tmp_path):
    rows = {"time_s": np.arange(400) / 4, "input_tokens": [10, 30, 50, 900] * 100, "output_tokens": 4}
    pd.DataFrame(rows).to_csv(tmp_path / "log.csv", index=False)
    study = {
        "model": str(tiny_gguf),
        "variants": ["f16"],
        "sets": [DOCS],
        "workload": {"log": str(tmp_path / "log.csv")},
    }
    run = take(tmp_path / "run", "quality speed cost", **study, speed={"budget": "4s", "sweeps": False})
    statuses = (
        run.records("requests")
        .query("scenario == 'bulk' and status != 'unfinished'")
        .groupby("input_tokens")["status"]
        .unique()
    )
    assert {size: list(found) for size, found in statuses.items()} == {
        10: ["ok"],
        30: ["ok"],
        50: ["ok"],
        900: ["rejected"],
    }
    assert "25% of requests are longer" in run.decision["reason"]


def test_a_target_that_one_request_misses_gets_no_load_test(tmp_path):
    with MockServer(ttft_ms=60) as mock:
        study = {"variants": [{"endpoint": mock.url}], "workload": WORKLOAD, "slo": {"ttft_p95": "20ms"}}
        run = take(tmp_path, "speed cost", **study, speed={"budget": "5s"})
    assert "It was not tested under load" in notes(run) and "peak" not in set(run.table("speed")["scenario"])
    assert run.decision["status"] == "none_passes"


@pytest.mark.parametrize(("long_ones", "given_up"), [(1, False), (20, True)])
def test_a_slow_request_ends_the_timing_only_if_its_length_is_common_enough(long_ones, given_up):
    profile = LoadProfile(np.array([[900, 4]] * long_ones + [[10, 4]] * 99), {})
    plan = SimpleNamespace(profile=profile, targets_ms={("latency_ms", 95): 100}, metered=False)
    single = Trial([Timing(0, 900, 4, "ok", 500, 500, 500)], [], 1)
    assert bool(scenarios._missed_target(SimpleNamespace(plan=plan, encodes=False), single)) == given_up


def test_a_budget_too_short_for_one_request_says_so(tmp_path):
    with MockServer(tpot_ms=50) as mock:
        workload = WORKLOAD | {"output_tokens": 500}
        run = take(
            tmp_path,
            "speed cost",
            variants=[{"endpoint": mock.url}],
            workload=workload,
            speed={"budget": "1s"},
        )
    assert "raise speed.budget" in notes(run) and run.decision["status"] == "inconclusive"


def test_an_endpoint_priced_by_the_token_is_never_saturated_and_stays_under_its_cap(tmp_path):
    offer = {"name": "api", "variant": "hosted", "input_price": "100/Mtok", "output_price": "100/Mtok"}
    with MockServer(ttft_ms=5) as mock:
        variants = [{"name": "hosted", "endpoint": mock.url, "max_spend": 0.2}]
        run = take(
            tmp_path, "speed", variants=variants, offers=[offer], workload=WORKLOAD, speed={"budget": "4s"}
        )
    requests = run.records("requests")
    assert not {"bulk", "concurrency_sweep"} & set(requests["scenario"]) and "max_spend" in notes(run)
    assert 0 < (requests["input_tokens"] + requests["output_tokens"]).sum() * 100 / 1e6 <= 0.2


def test_a_launched_server_is_timed_drilled_and_held_against_its_file_in_process(tiny_gguf, tmp_path):
    port = unused_port()
    launch = f"python -m llama_cpp.server --model {{f16}} --host 127.0.0.1 --port {port} --interrupt_requests false"
    served = {
        "name": "served",
        "endpoint": f"http://127.0.0.1:{port}/v1",
        "api": "completions",
        "launch": launch,
    }
    speed = {"budget": "6s", "sweeps": False, "failover": True}
    run = take(
        tmp_path,
        "speed",
        model=str(tiny_gguf),
        variants=["f16", served],
        sets=[DOCS],
        speed=speed,
        workload=WORKLOAD,
    )
    own = run.table("speed").query("variant == 'served'")
    priced = what_if(stored_study(run, {"availability.recovery": "1ms"}), run).table.set_index("variant")
    assert priced.at["served", "availability"] == "fail"
    for metric in ("recovery_s", "requests_lost"):
        assert priced.at["served", metric] == figure(own, metric=metric)
    for metric in ("load_s", "peak_memory_bytes", "recovery_s", "requests_lost"):
        assert figure(own, metric=metric) > 0
    assert np.isfinite(figure(own, metric="http_overhead_ms"))


def test_what_http_adds_does_not_grow_with_the_spread_of_request_sizes():
    def timed(*latencies_ms):
        trial = Trial([Timing(0, 8, 2, "ok", latency_ms=ms) for ms in latencies_ms], [], 1)
        return Measurement(RoundState(0), [[Result("single", {}, trial, None)]])

    (row,) = servers.http_overhead(timed(14, 1006, 105), timed(10, 1000, 100))
    assert (row["value"], row["high"]) == pytest.approx((5, 5 + 4.303 / 3**0.5), rel=1e-3)


def test_another_rate_redoes_the_load_tests_and_own_prompts_are_counted_by_the_server(tmp_path):
    (tmp_path / "own.csv").write_text("prompt,reference\n" + f"{' '.join('a' * 40)},b\n" * 3)
    sets = [{"name": "own", "kind": "generate", "path": str(tmp_path / "own.csv")}]
    with MockServer(ttft_ms=1, tpot_ms=1) as mock:
        study = {
            "variants": [{"endpoint": mock.url}],
            "sets": sets,
            "speed": {"budget": "2s", "sweeps": False},
        }

        def timed(rate):
            workload = {"rate": rate, "output_tokens": 2, "prompts": "own"}
            return take(tmp_path / "run", "speed", workload=workload, **study)

        first = timed("3/s").records("requests")
        assert timed("3/s").records("requests").equals(first)
        run = timed("5/s")
    tests = run.table("speed").query("scenario in ('expected', 'peak')")
    assert set(tests["offered_rps"] * run.records("engines")["tested_replicas"][0]) == {5}
    lengths = run.records("lengths")  # of 79 characters and 40 words each
    assert set(lengths["counted_by"]) == {"server"} and lengths["input_tokens"].between(39, 43).all()


def test_only_the_last_round_is_timed_again_under_another_load():
    plan = SimpleNamespace(load="old", targets="any")
    states = [RoundState(80, 1), RoundState(50, 2), RoundState(0, 3, tested_load="old")]
    saved = Measurement(states[-1], [["a"], ["b"], ["c"]], [Ending(state, {}, {}) for state in states])
    assert saved.resumed(plan, 120).done
    plan.load = "new"
    again = saved.resumed(plan, 120)
    assert (again.results, again.state, again.done) == (["a", "b"], states[1], False)


def open_loop(served, behind):
    timings = [Timing(at, 8, 2, "ok", 5, 5, 10 + at % 7) for at in range(served)] + [Timing(0, 8, 2)] * behind
    return Result("peak", {"offered_rps": 20}, Trial(timings, [], 10), telemetry.MachineUse(np.nan, 0, 0))


def test_a_percentile_needs_enough_samples_and_does_not_forget_stragglers():
    def known(result):
        rows = pd.DataFrame(tables.trial_rows([result], {}, None)).dropna(subset="value")
        return [metric for metric in rows["metric"] if metric.startswith("latency")]

    assert known(open_loop(30, 0)) == ["latency_ms_p50"]
    assert known(open_loop(100, 0)) == ["latency_ms_p50", "latency_ms_p95"]
    assert known(open_loop(100, 8)) == ["latency_ms_p50"]


def test_a_failed_stream_has_no_latency_and_guessed_counts_give_estimated_rates():
    timings = [Timing(0, 8, 2, "ok", 5, 5, 10, counts_estimated=True)] * 6 + [
        Timing(0, 8, 2, "failed", 1, 1, 2)
    ] * 9
    rows = pd.DataFrame(tables.trial_rows([Result("single", {}, Trial(timings, [], 1), None)], {}, None))
    assert (figure(rows, metric="latency_ms_p50"), figure(rows, metric="error_rate")) == (10, 0.6)
    assert figure(rows, "evidence", metric="decode_tokens_per_s") == "estimated"


def test_no_two_prompts_that_a_server_is_sent_start_alike():
    rounds = [Prompts(lambda text: len(text.split()), cached_elsewhere=True) for _ in range(2)]
    sent = []
    for prompts in rounds * 10:
        sent += [prompts.synthetic(1), prompts.own("same"), prompts.own([{"content": "same"}])[0]["content"]]
    assert len({tuple(text.split()[:4]) for text in sent}) == len(sent)


def test_overload_has_its_verdict_and_the_rate_that_was_sustained():
    rows = pd.DataFrame(tables.trial_rows([open_loop(50, 150)], {}, None))
    assert figure(rows, "note", metric="requests_per_s") == "cannot keep up: offered 20/s, it sustained 5/s"
    assert figure(rows, metric="error_rate") == 0.75


def test_a_round_that_the_budget_cut_off_does_not_lower_the_rate_at_full_load():
    wave, cut = [Timing(0, 8, 2, "ok", 5, 5, 2000)] * 4, [Timing(0, 8, 2)] * 4
    whole, half, nothing = (
        Result("bulk", {"concurrency": 4}, Trial(timings, [], seconds), telemetry.MachineUse(np.nan, 0, 0))
        for timings, seconds in ((wave, 2), (wave + cut, 3.9), (cut, 1))
    )
    rows = pd.DataFrame(tables.trial_rows([whole, half, nothing], {}, 100))
    rates = ("requests_per_s", "output_tokens_per_s", "energy_j_per_request")
    assert [figure(rows, metric=metric) for metric in rates] == [2, 4, 50]
    assert RoundState(0, capacities_rps=[2, 0, 0]).capacity_rps == 2

    assert np.isnan(figure(pd.DataFrame(tables.trial_rows([nothing], {}, None)), metric="requests_per_s"))
    results = [whole._replace(scenario="single"), nothing]
    (note,) = caveats.on_variant("q", ENDPOINT, results, [Ending(RoundState(0), {}, {})])
    assert note.warning and "Raise speed.budget" in note.text


@pytest.mark.parametrize(("duration_s", "kept"), [(1, 0), (20, 1)])
def test_a_load_test_with_no_answer_counts_only_if_it_had_time_for_one(duration_s, kept):
    unanswered = open_loop(0, 3)._replace(trial=Trial([Timing(0, 8, 2)] * 3, [], duration_s))
    profile = LoadProfile(np.array([[8, 2]]), {"peak": 1}, True)
    bench = SimpleNamespace(
        plan=SimpleNamespace(
            profile=profile, metered=False, max_utilization=0.7, engine=EngineSettings(4, 256)
        ),
        state=RoundState(0, capacities_rps=[2]),
        random=np.random.default_rng(0),
        left_s=lambda: duration_s,
        most=lambda _: 3,
        drawn=lambda *_: [],
        trial=lambda *_, **__: unanswered,
    )
    assert len(list(scenarios._load_tests(bench))) == kept


def test_steal_crowding_and_a_build_that_wastes_the_cpu_are_warned_of(monkeypatch):
    monkeypatch.setattr(host, "cpu", lambda: {"instruction_sets": ["avx2", "fma"]})
    result = open_loop(9, 0)._replace(scenario="single", usage=telemetry.MachineUse(np.nan, 0.2, 0.4))
    found = caveats.on_variant(
        "q",
        LLAMA_CPP,
        [result],
        [Ending(RoundState(0), {}, {"build_features": ["FMA"], "placement": "1 of 3 layers on the GPU"})],
    )
    warnings = " ".join(note.text for note in found if note.warning)
    assert "without the CPU's AVX2," in warnings and "took 20%" in warnings and "a core 40%" in warnings
    assert "q ran with 1 of 3 layers on the GPU" in warnings


def test_the_time_lost_to_others_is_recorded_for_each_variant(run):
    lost = run.records("engines")[["steal", "crowding"]]
    assert len(lost) == 2 and ((lost >= 0) & (lost < 1)).all(axis=None)
    results = [
        open_loop(9, 0)._replace(usage=telemetry.MachineUse(np.nan, 0.2, share)) for share in (0.1, 0.5)
    ]
    assert tables.time_lost(results, remote=False) == pytest.approx((0.2, 0.3))
    assert np.isnan(tables.time_lost(results, remote=True)[1])


@pytest.mark.parametrize(("round_robin", "spread"), [(True, 0.5), (False, 1)])
def test_one_of_four_replicas_gets_a_quarter_of_the_arrivals(round_robin, spread):
    profile = LoadProfile(np.array([[8, 2]]), {"peak": 20}, round_robin)
    gaps_s = np.diff(profile.arrivals("peak", 4, 20_000, np.random.default_rng(0)))
    assert (gaps_s.mean(), gaps_s.std() / gaps_s.mean()) == pytest.approx((0.2, spread), rel=0.03)
