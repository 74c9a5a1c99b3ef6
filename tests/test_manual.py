"""The manual's examples are held against the product, so that a change to one cannot leave the other behind."""

import re
import shlex
from pathlib import Path

import pytest
import typer.main
import yaml

from evalkit.cli import app
from evalkit.study import build_study
from evalkit.study.descriptions import DESCRIPTIONS
from evalkit.study.schema import study_schema

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    fence = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [(page.name, block) for page in PAGES for block in fence.findall(page.read_text())]


def test_every_command_has_the_arguments_and_flags_that_it_is_shown_with():
    commands = typer.main.get_command(app).commands
    lines = [line for _, block in blocks("sh") for line in re.findall(r"^evalkit .*", block, re.MULTILINE)]
    for line in lines:
        _, name, *words = shlex.split(line.partition("&&")[0], comments=True)
        commands[name].make_context(name, words)
    assert len(lines) > 10


def test_every_command_and_flag_is_in_the_manual():
    manual = " ".join(page.read_text() for page in PAGES)
    for name, command in typer.main.get_command(app).commands.items():
        flags = [flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")]
        assert [word for word in (f"evalkit {name}", *flags) if word not in manual] == []


def studies():
    """An example shows a few keys, or several forms of one key. The keys that it leans on are added."""
    for page, block in blocks("yaml"):
        repeated = len({line.partition(":")[0] for line in block.splitlines()}) == 1
        for text in block.splitlines() if repeated else [block]:
            shown = yaml.safe_load(text)
            if "jobs" in shown:  # a CI workflow
                continue
            if "services" in shown:
                yield pytest.param(shown, id=page)
                continue
            if "metrics" in shown:
                shown = {"sets": [{"kind": "generate", "path": "qa.csv", **shown}]}
            kinds = {"wiki": "text", "arc": "choice", "qa": "generate"}
            sets = [{"name": name, "kind": kind, "path": f"{name}.csv"} for name, kind in kinds.items()]
            yield pytest.param(
                {"model": "org/model", "variants": ["q8_0", "q4_0"], "sets": sets} | shown, id=page
            )


@pytest.mark.parametrize("content", list(studies()))
def test_every_example_of_a_study_is_valid(content):
    assert content.keys() <= build_study(content).dump().keys()


def schema_keys():
    """Each key at any depth, as the name of its part, its own name, and its schema."""
    schema = study_schema()
    parts = {"Study": schema, **schema["$defs"]}
    return [(name, key, entry) for name, part in parts.items() for key, entry in part["properties"].items()]


def test_every_key_of_a_study_has_a_description_in_the_schema():
    missing = [f"{part}.{key}" for part, key, entry in schema_keys() if not entry.get("description")]
    assert missing == [], "Describe them in evalkit/study/descriptions.py."


def test_every_key_of_a_study_has_a_row_in_the_manual_that_says_the_same():
    """A row may name several keys, and may show what they are nested in: `speed.budget`."""
    row = re.compile(r"^\| (`[^|]+`) \|([^|]*)\|([^|]*)\|$", re.MULTILINE)
    shown = {
        (key, meaning.strip(), default.strip())
        for page in PAGES
        for keys, default, meaning in row.findall(page.read_text())
        for key in re.findall(r"`(?:\w+\.)*(\w+)`", keys)
    }
    wanted = [(key, *DESCRIPTIONS.get(part, {}).get(key, ("?", "?"))) for part, key, _ in schema_keys()]
    missing = [
        f"| `{key}` | {default} | {meaning} |"
        for key, meaning, default in wanted
        if (key, meaning, default) not in shown
    ]
    assert missing == [], "Add or correct these rows under docs/."


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.is_file(), f"{page.name}: {file}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page.name}: {file}#{anchor}"
