"""False alarms and power of `evalkit run --baseline`, with a real model on this machine.

python -m benchmarks.repeats [--repeats 10] [--model ID] [--budget 5s] [--out DIR]

An unchanged study is run against its first run, which should raise no alarm. Then q8_0 is swapped for q4_0,
and the threads are halved, which should each raise one. Reports are left out, to save time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from evalkit.core import host
from evalkit.run import Run
from evalkit.workflows.compare import stored_comparison

THREADS = 2
CHANGES = {"q4_0 for q8_0": "variants.served.precision=q4_0", "one thread for two": "speed.threads=1"}


def write_study(folder: Path, model: str, budget: str) -> None:
    study = {
        "model": str(Path(model).absolute()) if Path(model).exists() else model,
        "reference": "f16",
        "variants": [{"name": "served", "precision": "q8_0"}],
        "sets": [{"name": "docs", "kind": "text", "path": "builtin:python-docs", "window": 256, "limit": 6}],
        "workload": {"rate": "0.5/s", "input_tokens": 32, "output_tokens": 8},
        "speed": {"budget": budget, "sweeps": False, "threads": THREADS},
        "machine": {"price": "20/month"},
    }
    (folder / "study.yaml").write_text(yaml.safe_dump(study))


def run(folder: Path, name: str, *options: str) -> bool:
    """Prints a row, and returns whether the alarm was raised."""
    command = ["evalkit", "run", "study.yaml", "--only", "quality,speed,cost", "--out", name, *options]
    started = time.time()
    done = subprocess.run([sys.executable, "-m", *command], cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, 3):
        sys.exit(f"{name} failed with status {done.returncode}:\n{done.stderr}")
    row = f"{name:<20} exit {done.returncode}  {time.time() - started:4.0f} s"
    if comparison := stored_comparison(Run(folder / name)):
        rates = [each.new / each.old - 1 for each in comparison.changes if each.metric.endswith("_per_s")]
        again = "measured twice" if done.stderr.count("] speed") > 1 else "measured once "
        row += f"  rates {min(rates):+4.0%} to {max(rates):+4.0%}  {again}  {comparison.headline}"
    print(row, flush=True)
    return done.returncode == 3


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", default="5s", help="of timing, for each of the two variants")
    parser.add_argument("--out", type=Path, help="a new folder, to keep the runs in")
    options = parser.parse_args()
    if host.cores() < THREADS:
        sys.exit(f"This needs {THREADS} cores, so that halving the threads slows it.")
    print(f"{options.model} on {host.cpu()['cpu']}, {options.budget} of timing for each variant")
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.out or Path(scratch, "runs")
        folder.mkdir(parents=True)  # an old one would resume, and time nothing
        write_study(folder, options.model, options.budget)
        run(folder, "baseline")
        against = ("--baseline", "baseline")
        false = sum(run(folder, f"repeat {number + 1}", *against) for number in range(options.repeats))
        true = sum(run(folder, name, *against, "--set", change) for name, change in CHANGES.items())
    print(f"Alarms: {false} of {options.repeats} unchanged repeats, {true} of {len(CHANGES)} real changes.")
    sys.exit(0 if (false, true) == (0, len(CHANGES)) else 1)


if __name__ == "__main__":
    main()
