"""A full disk and a damaged cache: the message names the cause, and finished files are kept."""

from pathlib import Path

import pytest

import evalkit
from evalkit.core.errors import InputError
from evalkit.core.files import file_sha256
from evalkit.runtimes import worker
from evalkit.study import build_study

pytestmark = pytest.mark.slow

# Writes through numpy, as llama.cpp's converter does, without the seconds that it takes to import torch.
CONVERTER = "import numpy, sys; numpy.fromfile({!r}, 'u1').tofile(sys.argv[sys.argv.index('--outfile') + 1])"


@pytest.fixture
def cache(tiny_gguf, tmp_path, monkeypatch):
    monkeypatch.setenv("EVALKIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "gguf"


@pytest.fixture
def stage(tiny_model, tiny_gguf, cache, tmp_path):
    (tmp_path / "convert_hf_to_gguf.py").write_text(CONVERTER.format(str(tiny_gguf)))
    study = {"model": str(tiny_model), "variants": ["q8_0", "q4_0"], "reference": "q8_0"}
    study |= {"llama_cpp_source": str(tmp_path), "trust_remote_code": True}
    study["sets"] = [{"name": "triage", "kind": "choice", "path": "builtin:support-triage"}]
    return lambda name: evalkit.open_stage(name, build_study(study), tmp_path / "run")


def build(stage):
    preparation = stage("quantize")
    preparation.fetch()
    return preparation.build(check=False).set_index("variant")


def written(cache):
    return {file.name.partition("-")[2]: file.stat().st_mtime_ns for file in cache.glob("*.gguf")}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_named_while_converting_and_while_quantizing(stage, cache, monkeypatch):
    call, full_at = worker.call, ["f16"]

    def on_a_full_disk(task, **arguments):
        if arguments.get("precision") in full_at:
            arguments["target"].symlink_to("/dev/full")
        return call(task, **arguments)

    monkeypatch.setattr(worker, "call", on_a_full_disk)
    message = "No space left on device for .*Free some space"
    assert build(stage)["error"].str.match(message).all() and not written(cache)

    full_at[:] = ["q4_0"]
    variants, finished = build(stage), written(cache)
    assert list(variants["status"]) == ["ok", "failed"] and variants["error"].str.match(message)["q4_0"]
    assert finished.keys() == {"f16.gguf", "q8_0.gguf"} and not list(cache.glob(".*.partial"))

    full_at.clear()
    assert set(build(stage)["status"]) == {"ok"} and finished.items() < written(cache).items()


def test_a_damaged_cache_entry_is_never_measured_and_only_it_is_made_again(stage, cache):
    build(stage)
    [file], before = cache.glob("*-q4_0.gguf"), written(cache)
    sha256 = file_sha256(file)
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))  # it would still load
    with pytest.raises(InputError, match=r"'q4_0', has changed or is damaged\. Run the quantize stage again"):
        stage("speed").plan()
    assert set(build(stage)["status"]) == {"ok"} and file_sha256(file) == sha256
    assert {name for name, time in written(cache).items() if time != before[name]} == {"q4_0.gguf"}
