"""CPU time and peak memory of reading at ten times the usual size, and of refusing what is past the limits.

python -m benchmarks.sizes [--times 10]

The usual sizes are a set of 10,000 items, a text of 1.3 MB, a log of 300,000 requests, a SkyPilot catalog of
20,000 rows and a LiteLLM file of 3,000 models. Each file is read in a new process, whose imports count in its
memory and not in its time.
"""

import argparse
import gzip
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from evalkit.core.errors import InputError
from evalkit.core.units import show_bytes, show_duration
from evalkit.inputs.logs import read_log
from evalkit.inputs.prices import read_price_list
from evalkit.inputs.sets import load_set
from evalkit.inputs.traffic import summarize
from evalkit.study import SetSpec, load_study


class Case(NamedTuple):
    file: Path
    read: Callable[[Path], str]


def a_set(kind: str, file: Path) -> str:
    return f"{load_set(SetSpec(name='set', kind=kind, path=str(file)), 0).total:,} items"


def a_log(file: Path) -> str:
    log = read_log(file)
    return f"{summarize(log.requests, log.start).requests:,} requests"


def a_price_list(file: Path) -> str:
    return f"{len(read_price_list(file).listings):,} ids"


def a_study(file: Path) -> str:
    return f"the study {load_study(file).name}"


def saved(frame: pd.DataFrame, stem: Path, *suffixes: str) -> Iterator[Path]:
    writers: dict[str, Callable[[Path], object]] = {
        ".csv": partial(frame.to_csv, index=False),
        ".csv.gz": partial(frame.to_csv, index=False, compression={"method": "gzip", "compresslevel": 1}),
        ".jsonl": partial(frame.to_json, orient="records", lines=True),
        ".parquet": frame.to_parquet,
        ".xlsx": partial(frame.to_excel, index=False),
    }
    for suffix in suffixes:
        writers[suffix](file := stem.with_suffix(suffix))
        yield file


def written(file: Path, text: str) -> Path:
    file.write_text(text)
    return file


def sets(folder: Path, times: float) -> Iterator[Case]:
    rng, count = np.random.default_rng(0), round(10_000 * times)
    words = np.array([f"w{number}" for number in range(5000)])

    def texts(length: int) -> list[str]:
        return [" ".join(row) for row in rng.choice(words, (count, length))]

    choice = pd.DataFrame({"question": texts(25), **{letter: texts(4) for letter in "ABCD"}})
    choice["answer"] = rng.choice(list("ABCD"), count)
    for file in saved(choice, folder / "choice", ".csv", ".jsonl", ".parquet", ".xlsx"):
        yield Case(file, partial(a_set, "choice"))
    for file in saved(pd.DataFrame({"prompt": texts(150), "reference": texts(20)}), folder / "qa", ".jsonl"):
        yield Case(file, partial(a_set, "generate"))
    yield Case(written(folder / "text.txt", "\n\n".join(texts(22))), partial(a_set, "text"))


def logs(folder: Path, times: float) -> Iterator[Case]:
    rng, count = np.random.default_rng(0), round(300_000 * times)
    instants = np.datetime64("2024-03-14") + np.sort(rng.integers(0, 7 * 86_400_000, count)).astype("m8[ms]")
    log = pd.DataFrame({"timestamp": np.datetime_as_string(instants, timezone="UTC")})
    log["input_tokens"], log["output_tokens"] = rng.integers(1, 2000, (2, count))
    for file in saved(log, folder / "log", ".csv", ".csv.gz", ".jsonl", ".parquet"):
        yield Case(file, a_log)
    line = '{{"timestamp": "{}", "usage": {{"prompt_tokens": {}, "completion_tokens": {}}}}}\n'.format
    yield Case(written(folder / "nested.jsonl", "".join(map(line, *(log[name] for name in log)))), a_log)


def price_lists(folder: Path, times: float) -> Iterator[Case]:
    rows = np.arange(round(20_000 * times))
    machines = pd.DataFrame({"InstanceType": [f"m{row // 20}.large" for row in rows], "Region": rows % 20})
    machines = machines.assign(vCPUs=4, MemoryGiB=16, Price=(rows % 977 + 1) / 100, SpotPrice=0.05)
    yield Case(next(saved(machines, folder / "skypilot", ".csv")), a_price_list)
    model = {"input_cost_per_token": 1.5e-7, "output_cost_per_token": 6e-7, "litellm_provider": "some"}
    model |= {f"supports_feature_{number}": True for number in range(12)}
    models = {f"model-{number}": model for number in range(round(3000 * times))}
    yield Case(written(folder / "litellm.json", json.dumps(models, indent=4)), a_price_list)


def past_the_limits(folder: Path) -> Iterator[Case]:
    aliases = "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(60))
    yield Case(written(folder / "alias-bomb.yaml", f"a0: &a0 [x, x]\n{aliases}"), a_study)
    (folder / "bomb.csv.gz").write_bytes(gzip.compress(b"0" * 10**7) * 1000)  # 10 GB
    yield Case(folder / "bomb.csv.gz", a_log)
    yield Case(written(folder / "1e9-a-second.yaml", "model: a/b\nworkload: {rate: 1e9/s}\n"), a_study)


def measured(case: Case) -> tuple[float, int, str]:
    """The peak is Linux's VmHWM, since getrusage hands a new process its parent's."""
    started = time.process_time()
    try:
        result = case.read(case.file)
    except InputError as error:
        result = f"refused{str(error).removeprefix(str(case.file)).partition('. ')[0]}"
    cpu_s = time.process_time() - started
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return cpu_s, int(peak_kib) * 1024, result


def main(times: float) -> None:
    print("| File | Size | CPU time | Peak memory | Result |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for cases in (
            *(write(folder, times) for write in (sets, logs, price_lists)),
            past_the_limits(folder),
        ):
            for case in cases:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    cpu_s, peak_bytes, result = process.submit(measured, case).result()
                sizes = show_bytes(case.file.stat().st_size), show_duration(cpu_s), show_bytes(peak_bytes)
                print(f"| {case.file.name} | {' | '.join(sizes)} | {result} |", flush=True)
                case.file.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--times", type=float, default=10, help="the usual size")
    main(parser.parse_args().times)
