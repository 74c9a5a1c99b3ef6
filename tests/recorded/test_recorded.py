"""What users see today, held against records of it: help, schema, study files, decisions and reports.

A difference is a change of behaviour. Where that is meant, renew the records and read their diff:

    pytest tests/recorded --renew-records
"""

import csv
import difflib
import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from bs4 import BeautifulSoup

import evalkit
from tests.in_process import command
from tests.recorded import measurements

HERE = Path(__file__).parent
RUNS = yaml.safe_load((HERE / "runs.yaml").read_text(encoding="utf-8"))
BLOCKS = re.compile(r"^(p|h\d|li|tr|div|pre|summary|figcaption|title|nav|aside|section)$")
VARYING = {r"\d+ days ago": "N days ago", r"· \d+ [A-Z]\w+ \d{4}": "· DATE", r" +\n": "\n"}

pytestmark = pytest.mark.usefixtures("no_kernel", "no_pictures")


@pytest.fixture
def same_as(request, tmp_path, monkeypatch):
    """Compares a text with its record, less what depends on the folder, the terminal and the day."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def compare(name, parts):
        text = "\n".join(parts).replace(str(tmp_path), ".").rstrip() + "\n"
        for varying, fixed in VARYING.items():
            text = re.sub(varying, fixed, text)
        file = HERE / "records" / name
        if request.config.getoption("--renew-records"):
            file.write_text(text, encoding="utf-8")
        lines = (each.splitlines() for each in (file.read_text(encoding="utf-8"), text))
        if changes := list(difflib.unified_diff(*lines, name, "this code", lineterm="", n=1)):
            pytest.fail("\n".join(changes), pytrace=False)

    return compare


def rounded(value):
    """To 4 digits, by way of 9, so that a last bit cannot tip a figure that ends in 5."""
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return [rounded(each) for each in value]
    return float(f"{float(f'{round(value, 12):.9g}'):.4g}") + 0.0 if isinstance(value, float) else value


def outline(value):
    return yaml.safe_dump(value, sort_keys=False, default_flow_style=None, width=10**6, allow_unicode=True)


def transcript(*words):
    done = command(*words)
    lines = [
        line for line in done.stderr.splitlines() if not re.match(r"  .*: \d.*(s|left)$", line)
    ]  # timings
    shown = [f"$ evalkit {' '.join(words)}", *(f"! {line}" for line in lines), done.stdout.rstrip()]
    return "\n".join([*shown, f"exit status {done.returncode}\n"])


def columns(file):
    """A line for each column of a table, so that a diff names the one that changed."""

    def cell(text):
        return str(rounded(float(text))) if re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?e[+-]\d+)", text) else text

    lines = []
    for name, *cells in zip(*csv.reader(file.read_text(encoding="utf-8").splitlines()), strict=True):
        shown = [cell(text) for text in cells]
        shown = [
            '"' if len(text) > 20 and text in shown[at - 1 : at] else text for at, text in enumerate(shown)
        ]
        lines.append(f"{name}: {' | '.join(shown) if any(shown) else ''}")
    return "\n".join([f"# {file.name}", *lines, ""])


def visible_text(file):
    page = BeautifulSoup(file.read_text(encoding="utf-8"), "html.parser")
    for hidden in page(["style", "script"]):
        hidden.decompose()
    for picture in page("img"):
        picture.replace_with(f"[{picture['alt']}]")
    for cell in page(["td", "th", "dt"]):
        cell.append(" |")
    for block in page(BLOCKS):
        block.insert(0, "\0")
        block.append("\0")
    lines = (" ".join(line.split()) for line in page.get_text(" ").split("\0"))
    return "\n".join(filter(None, lines))


def decided(folder):
    run = evalkit.open_run(folder)
    notes = [f"{'warning' if note.warning else 'note'}: {note.text}" for note in run.notes()]
    return [
        columns(run.path / "gates.csv"),
        columns(run.path / "cost.csv"),
        "# decision.json",
        outline(rounded(json.loads((run.path / "decision.json").read_text(encoding="utf-8")))),
        "\n".join(["# notes", *notes, ""]),
        "# report.html",
        visible_text(run.report),
    ]


def study_of(name, **keys):
    """As a run stores it: with a name and a model on every variant."""
    study = RUNS["usual"]["study"] | RUNS[name]["study"] | keys
    if study["variants"]:
        study["variants"] = [
            {"name": each, "precision": each, "model": study["model"]} if isinstance(each, str) else each
            for each in study["variants"]
        ]
    return {key: value for key, value in study.items() if value is not None}


def test_every_commands_help(same_as):
    names = re.findall(r"^  (\w+) ", command("--help").stdout.partition("Commands:")[2], re.M)
    same_as("help.txt", [transcript("--help"), *(transcript(name, "--help") for name in names)])


def test_the_schema(same_as):
    def by_key(value):
        """A line for each key of a study. The order of a mapping means nothing in a schema."""
        if isinstance(value, dict) and '"properties"' in json.dumps(value):
            return {key: by_key(each) if key != "properties" else flat(each) for key, each in value.items()}
        return value

    def flat(properties):
        return {key: json.dumps(each, sort_keys=True).replace('"', "") for key, each in properties.items()}

    schema = json.loads(command("schema").stdout)
    same_as("schema.yaml", [yaml.safe_dump(by_key(schema), default_flow_style=False, width=10**6)])


def test_what_study_files_resolve_to(same_as):
    parts = []
    for text in (HERE / "studies.txt").read_text(encoding="utf-8").split("---\n"):
        Path("study.yaml").write_text(text, encoding="utf-8")
        try:
            result = outline(evalkit.load_study("study.yaml").dump())
        except evalkit.InputError as error:
            result = f"{error}\n"
        parts += [*(f"> {line}" for line in text.splitlines()), result]
    same_as("studies.txt", parts)


def test_the_summary_of_a_log_and_the_plan_of_a_study(same_as):
    measurements.write_log("day.csv")
    Path("study.yaml").write_text(yaml.safe_dump(study_of("offers-only", workload={"log": "day.csv"})))
    slips = ["offers.box.catalog=aws/g6.xlarg", "offers.other.price=1/hour", "workload.log=absent.csv"]
    checks = [transcript("check", "study.yaml", "--set", slip) for slip in slips]
    same_as("check.txt", [transcript("traffic", "day.csv"), transcript("check", "study.yaml"), *checks])


def test_the_decision_on_the_stored_run(same_as):
    for name in ("run", "old"):
        shutil.copytree(HERE.with_name("stored") / "v1", name)
    parts = [transcript("decide", "run", "--strict", "--set", "machine.price=50/month"), *decided("run")]
    same_as("stored-v1.txt", [*parts, "", transcript("compare", "old", "run")])


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_the_decision_on_a_made_up_run(same_as, name):
    case = RUNS[name]
    measurements.write_log("day.csv")
    measurements.write_llama_bench(Path("bench.json"))
    if beside := case.get("beside"):
        measurements.write(Path("first"), study_of(name))
        measurements.write(Path("second"), study_of(name, machine=beside["machine"]), beside["pace"])
        said = transcript("merge", "first", "second", "--out", "run")
    else:
        measurements.write(Path("run"), study_of(name), **case.get("measured", {}))
        said = transcript("decide", "run", "--strict", *(f"--set={each}" for each in case.get("set", ())))
    same_as(f"{name}.txt", [said, *decided("run")])
