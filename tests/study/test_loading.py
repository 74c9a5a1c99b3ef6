import gzip

import pytest
import yaml

from evalkit.core.errors import InputError
from evalkit.core.files import bundled
from evalkit.study import build_study, load_study

CLEAN = (
    "model: owner/name\nname: café\nvariants: [q4_k_m]\nmachine: {price: 30/month}\nslo: {ttft_p95: 0.5s}\n"
)


@pytest.fixture
def load(tmp_path):
    def load(text, overrides=None, encoding="utf-8"):
        (tmp_path / "study.yaml").write_bytes(text.encode(encoding))
        return load_study(tmp_path / "study.yaml", overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_study_reads_the_same_however_it_was_saved_or_spelt(load, encoding):
    typed = CLEAN.replace("q4_k_m", "Q4-K-M").replace("0.5s", "500 ms").replace("\n", "\r\n")
    assert load(typed, encoding=encoding) == load(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: a/b", "unknown key 'modle'. Did you mean 'model'"),
        ("model: a/b\nworkload: {rte: 1/s}", "workload: unknown key 'rte'. Did you mean 'rate'"),
        ("model: a/b\nvariants: [q4_km]", "variants.0: unknown precision 'q4_km'. Did you mean 'q4_k_m'"),
        ("model: a/b\nvariants: [q8_0, Q8_0]", "two are named 'q8_0'"),
        ("model: a/b\nmodel: c/d", "line 2: 'model' is given twice"),
        ("model: a/b\nworkload: {rate: 1e9/s}", "workload.rate: this is over 1,000,000 requests a second"),
        ("model: a/b\ngates: [{set: wiki, metric: perplexity, within: 2%}]", "there is no set 'wiki'"),
        ("model: a/b\nworkload: {prompts: qa}", "workload.prompts: name a set"),
        ("model:\xa0a/b\nseed: 1", "no-break spaces"),
        ("model: a/b\nworkload:\n\xa0\xa0rate: 1/s", "no-break spaces"),
        (f"model: &a {'x' * 10_000}\nseed: [{'*a, ' * 2000}]", "nested aliases"),
        ("model: a/b\nworkload: {rate: 2/s, peak: 1/s}", "'peak' is below 'rate'"),
        ("model: a/b\nslo: {latency_p95: 2}", "Write it like 500ms"),
        ("model: a/b\nreference: q9", "neither a variant's name nor a precision"),
        ("variants: [{endpoint: 'http://127.0.0.1/v1', api_key_env: sk-123}]", "not the key itself"),
        ("model: [a", "Check the indentation"),
        ("", "a study is a YAML mapping"),
        ("model: " + "[" * 1000, "YAML"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            "nested aliases",
        ),
        (
            "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
            "nested aliases",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_study_names_the_file_the_key_and_the_cure(load, text, message):
    with pytest.raises(InputError, match=r"study\.yaml") as raised:
        load(text)
    assert message in str(raised.value)


def test_a_study_may_be_gzipped_within_the_same_limit(load, tmp_path):
    (file := tmp_path / "study.gz").write_bytes(gzip.compress(CLEAN.encode()))
    assert load_study(file) == load(CLEAN)
    file.write_bytes(gzip.compress(CLEAN.encode() + b"#" * 10**6))
    with pytest.raises(InputError, match="over 1 MB"):
        load_study(file)


def test_paths_count_from_the_study_file_and_names_stay_text(load, tmp_path):
    study = load("model: a/b\nsets: [{name: no, kind: text, path: data/x.txt}]\nmachine: {name: 007}")
    assert (study.sets[0].name, study.machine.name) == ("no", "007")
    assert study.sets[0].path == str(tmp_path / "data" / "x.txt")


def test_overrides_reach_entries_by_name_or_position(load):
    changes = ["variants.q4_k_m.kv_cache=q8_0", "variants.0.name=small", "workload.rate=10k/day"]
    study = load(CLEAN, changes)
    assert (study.variants[0].name, study.variants[0].kv_cache) == ("small", "q8_0")
    assert study.workload.rate_rps == pytest.approx(10_000 / 86_400)


@pytest.mark.parametrize("file", sorted(bundled("params").glob("*.yaml")), ids=lambda file: file.stem)
def test_every_ready_study_loads_and_survives_being_stored(file):
    study = load_study(file)
    assert build_study(study.dump()) == study


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("workload: {rate: 1000/s, scale: 1e6}", "with 'scale', this is over 1,000,000"),
        ("workload: {bulk: {items: 1e9, deadline: 1s}}", "bulk job needs over 1,000,000"),
        ("workload: {input_tokens: 1e9}", "input_tokens: '1000000000' should be less"),
        ("workload: {rate: 10.000/day}", "decimals or thousands"),
        ("workload: {rate: 10,000/day}", "a comma ends a value"),
        ("workload: {rate:5/s}", "plain space after a key"),
        ("workload: {log: 'https://example.invalid/a.csv'}", "Download the file"),
        ("rate: 5/s", "belongs under 'workload'"),
        ("workload:\n\trate: 5/s", "line 3.*not tabs"),
        ("machine: {ram: 1e308TB}", "machine.ram: cannot read"),
        ("machine: {date: 45365}", "like 2025-03-14"),
        ("gates: [{set: a, metric: accuracy, within: 2}]", "write 0.02"),
        ("gates: [{set: a, metric: f1, at_least: 80}]", "write 0.8"),
        ("gates: [{set: a, metric: accuracy, within: 1}]", "write 0.01"),
        ("gates: [{set: a, metric: flip_rate, at_most: 1}]", "write 0.01"),
        ("gates: [{set: a, metric: perplexity, at_most: 2%}]", "write within: 2%"),
        ("max_utilization: 70", "needs its sign"),
        ("growth: 20", "would add 2,000%. Write it like 20%"),
        ("growth: 5000%", "over 1,000% a year"),
        ("workload: {input_tokens: 1.000}", "input_tokens: in '1.000', '.' may mark decimals or thousands"),
        ("sets: [{kind: generate, path: a, max_tokens: 1.000}]", "decimals or thousands"),
        ("machine:\n  price: 1,204/hour", "decimals or thousands"),
        ("machine: {owned: {purchase: 3.500}}", "like 3.5 or 3500"),
        ("machine: {owned: {purchase: 9, watts: 1.200, energy_price: 0.2}}", "like 1.2 or 1200"),
        ("machine: {owned: {purchase: 9, watts: 400, energy_price: 30}}", "For 30 cents, write 0.3"),
        ("machine: {owned: {purchase: 9, cooling: 40}}", "cooling: 40 would add"),
    ],
)
def test_a_newcomers_slip_is_named_with_its_cure(load, text, message):
    with pytest.raises(InputError, match=message):
        load(f"model: a/b\n{text}\n")


def test_a_tilde_that_names_no_user_is_part_of_the_path(load, tmp_path):
    assert load("model: a/b\nworkload: {log: ~$log.xlsx}").workload.log == str(tmp_path / "~$log.xlsx")


def test_what_resembles_a_slip_only_once_it_is_stored_still_reads_back(load):
    study = load(
        "variants: [{endpoint: 'http://127.0.0.1:9/v1', extra_body: {repeat_penalty: 1.176}}]\n"
        "workload: {rate: 67.5/min}\ngrowth: [100%, 110%]\n"
        "machine: {owned: {purchase: 9, support: 13.5/year, cooling: 100%}}\n"
    )
    assert (study.growth, study.variants[0].extra_body) == ((1, 1.1), {"repeat_penalty": 1.176})
    assert load(yaml.safe_dump(study.dump())) == study
