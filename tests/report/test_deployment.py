import re
import shlex

import pytest

from evalkit.core.errors import InputError
from evalkit.report import Report, server_command

pytestmark = pytest.mark.slow

COMMON = (
    "--cache-type-k f16 --cache-type-v f16 --no-cache-prompt --cache-ram 0 --ctx-checkpoints 0 "
    "--load-mode none --fit off"
)


def rebuilt(run, **settings):
    variants = run.manifest["variants"]
    variants["q8_0"]["build"] |= settings
    run.update_manifest(variants=variants)
    return run


def test_the_command_pins_what_was_measured_and_reads_back_from_the_page(run_of, page_of):
    command = server_command(run_of("usual"), "q8_0", "vps")
    assert shlex.join(command) == (
        "llama-server --model '/models/my q8_0.gguf' --threads 2 --threads-batch 3 --parallel 4 --ctx-size 2048 "
        f"--kv-unified --kv-unified-per-slot 512 --batch-size 1024 --ubatch-size 512 {COMMON} "
        "--device none --n-gpu-layers 0 --temp 0 --repeat-penalty 1"
    )
    assert (
        shlex.split(page_of("usual").select_one("#deployment pre").get_text().replace("\\\n", "")) == command
    )
    assert f"Its SHA-256 is {'ab' * 32}." in page_of("usual").find(id="deployment").get_text()


def test_an_encoder_takes_its_batch_whole_and_keeps_its_pooling(run_of):
    command = shlex.join(server_command(run_of("bulk embeddings"), "q8_0", "vps"))
    assert "--threads 3 --threads-batch 3" in command
    assert "--batch-size 1024 --ubatch-size 1024" in command
    assert command.endswith("--embeddings --pooling last")


def test_each_machine_of_a_merged_run_has_its_own_settings_and_command(copy_of):
    run = copy_of("two machines")
    first = run.manifest["variants"]
    second = rebuilt(run, gpu_layers=20, kv_cache="q8_0").manifest["variants"]
    origins = {
        "vps": {"variants": first, "command": "evalkit run a"},
        "big": {"variants": second, "command": "evalkit run b"},
    }
    run.update_manifest(variants=first, merged=origins, afterwards=["evalkit merge a b --out RUN"])
    assert re.search(
        "On vps.*evalkit run a.*On big.*evalkit run b.*evalkit merge", Report(run.study, run).repeat().body
    )
    engines = run.records("engines")
    engines.loc[engines["machine"] == "big", ["device", "threads"]] = ["cuda", 8]
    run.write_records("engines", engines)
    small, big = (shlex.join(server_command(run, "q8_0", machine)) for machine in ("vps", "big"))
    assert "--device none --n-gpu-layers 0" in small
    assert all(
        part in big for part in ("--threads 8", "--split-mode none --n-gpu-layers 20", "--cache-type-v q8_0")
    )


def test_there_is_no_command_for_what_llama_server_cannot_serve(copy_of):
    run = copy_of("failures")
    with pytest.raises(InputError, match="was not timed"):
        server_command(run, "q4_0", "vps")
    with pytest.raises(InputError, match="is a classifier"):
        server_command(rebuilt(run, task="classify"), "q8_0", "vps")
    with pytest.raises(InputError, match="runs on transformers"):
        server_command(rebuilt(run, runtime="transformers"), "q8_0", "vps")
