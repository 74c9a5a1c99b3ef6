import re
import shlex

import pytest

from evalkit.core.errors import InputError
from evalkit.report import Report, server_command
from evalkit.report.sections.deployment import room_note
from evalkit.runtimes.headroom import room_for, shape_of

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
        "llama-server --model '/models/my q8_0.gguf' --threads 2 --threads-batch 3 --parallel 4 --ctx-size 8192 "
        f"--kv-unified --kv-unified-per-slot 2048 --batch-size 1024 --ubatch-size 512 {COMMON} "
        "--device none --n-gpu-layers 0 --temp 0 --repeat-penalty 1"
    )
    assert (
        shlex.split(page_of("usual").select_one("#deployment pre").get_text().replace("\\\n", "")) == command
    )
    assert f"Its SHA-256 is {'ab' * 32}." in page_of("usual").find(id="deployment").get_text()


def test_the_context_gets_the_headroom_that_the_offers_memory_allows(copy_of):
    run = copy_of("usual")
    engine = run.records("engines").query("variant == 'q8_0'").iloc[0].to_dict()
    fits, shape = run.records("memory_fit"), shape_of(run, "q8_0", "vps")
    (measured,) = fits.query("candidate == 'q8_0@vps'")["needed_bytes"]
    per_token = 4 * shape.kv_cache_bytes(1, 16)  # in 4 slots

    def room(available_bytes, **changes):
        run.write_records("memory_fit", fits.assign(available_bytes=available_bytes))
        return room_for(run, engine | changes)

    assert room(8e9) == (2048, 512, pytest.approx(measured + 1536 * per_token), 8e9, False)
    assert room(8e9, max_context=512)[0] == 512  # as the study's speed.context has it
    tight = room((measured + 600 * per_token) / 0.8)
    assert tight.context == 1024 and "Memory allows no more than 1,024" in room_note(tight)
    assert "--ctx-size 4096" in shlex.join(server_command(run, "q8_0", "vps"))
    assert room(measured).context == 512
    run.write_records("items", run.records("items").assign(input_tokens=1400, output_tokens=100))
    assert room(8e9, max_context=8192).context == 3072


def test_an_encoder_takes_its_batch_whole_and_keeps_its_pooling(run_of):
    command = shlex.join(server_command(run_of("bulk embeddings"), "q8_0", "vps"))
    assert "--threads 3 --threads-batch 3" in command
    assert "--batch-size 1024 --ubatch-size 1024" in command
    assert command.endswith("--embeddings --pooling last")


def test_a_replica_on_several_gpus_is_split_by_layers(copy_of):
    run = rebuilt(copy_of("two machines"), gpus_per_replica=2)
    run.write_records("engines", run.records("engines").assign(device="cuda"))
    command = shlex.join(server_command(run, "q8_0", "vps"))
    assert "--split-mode layer" in command and "--device CUDA0,CUDA1" in command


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
