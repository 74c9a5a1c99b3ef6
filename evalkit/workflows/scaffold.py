"""`evalkit init`: a study to edit, with its schema and its own copies of the notebooks."""

import json
from pathlib import Path

from evalkit.core.errors import InputError
from evalkit.core.files import bundled
from evalkit.core.project import STUDY
from evalkit.study.schema import study_schema

SCHEMA = "study.schema.json"
_STUDY_TEXT = """\
# yaml-language-server: $schema={schema}
#
# `evalkit check {study}` validates this file, and `evalkit run {study}` runs it with the notebooks in
# notebooks/. Only `model` is required. Paths count from this file.
name: {name}  # its runs go to outputs/<name>/

model: HuggingFaceTB/SmolLM2-135M-Instruct  # a Hub id, a local folder, a .gguf file, or repo/file.gguf
reference: f16  # what the others are compared with
variants:
  - q8_0  # GGUF types run on llama.cpp; fp32, bf16, fp16, int8 and nf4 run on transformers
  - q4_k_m
  # - {{name: larger, model: HuggingFaceTB/SmolLM2-360M-Instruct, precision: q4_k_m}}
  # - {{name: served, endpoint: "http://127.0.0.1:8080/v1", model: my-model, api_key_env: MY_KEY}}

# What quality is measured on. Kinds: text, choice, generate, classify, similarity, retrieval.
sets:
  - {{name: docs, kind: text, path: "builtin:python-docs", limit: 8}}  # replace it with your own data
  # - {{name: qa, kind: generate, path: qa.csv, metrics: [exact_match, f1], limit: 200}}

# How much worse than the reference is acceptable: 2% is relative, and 0.02 is absolute.
gates:
  - {{set: docs, metric: perplexity, within: 2%}}
  # - {{set: qa, metric: f1, within: 0.02}}

# Your traffic. For a request log, write {{log: requests.csv}} instead.
workload: {{rate: 0.5/s, peak: 1.5/s, input_tokens: 128, output_tokens: 32}}
slo: {{ttft_p95: 2s, latency_p95: 10s}}
speed: {{budget: 45s}}  # of timing, for each variant

# The machine that the run measures. The prices here are examples: put in your own.
machine: {{name: this-machine, price: 20/month}}
# Other ways to serve it. `assume` takes on trust what was not measured.
offers:
  # - {{name: t4, variant: q8_0, price: 0.526/hour, capacity: 20/s, assume: [quality, latency]}}
  # - {{name: api, input_price: 0.15/Mtok, output_price: 0.60/Mtok, assume: [quality, latency]}}

# For scheduled runs: the run to compare with (a regression exits with 3), and how many runs to keep.
# baseline: outputs/{folder}/latest
# keep: 30
"""


def init(folder: Path) -> dict[Path, bool]:
    """For each file, whether it was written. One that is there already is left as it is."""
    for each in (folder / "notebooks", folder, *folder.parents):
        if each.exists() and not each.is_dir():
            raise InputError(f"{each} is a file, where a folder is needed. Give another folder.")
    if (folder / "manifest.json").exists():
        raise InputError(f"{folder} holds a manifest.json, as a run does, so its notebooks would not be used. "
                         "Give another folder.")  # fmt: skip
    name = "".join(letter if letter.isalnum() or letter in "-_" else "-" for letter in folder.resolve().name)
    name = name[:100] or "study"
    study = _STUDY_TEXT.format(
        schema=SCHEMA, study=STUDY, name=json.dumps(name, ensure_ascii=False), folder=name
    )
    contents = {STUDY: study.encode(), SCHEMA: (json.dumps(study_schema(), indent=2) + "\n").encode()}
    for notebook in sorted(bundled("notebooks").glob("*.ipynb")):
        contents[f"notebooks/{notebook.name}"] = notebook.read_bytes()
    return {folder / file: _write_new(folder / file, content) for file, content in contents.items()}


def _write_new(file: Path, content: bytes) -> bool:
    file.parent.mkdir(parents=True, exist_ok=True)
    try:
        with file.open("xb") as handle:
            handle.write(content)
    except FileExistsError:
        return False
    except OSError:
        file.unlink(missing_ok=True)  # half a file would be kept by the next try
        raise
    return True
