"""What each key of a study means. The JSON Schema shows these words, and so do the manual's tables."""

from typing import NamedTuple


class Described(NamedTuple):
    meaning: str
    default: str = ""  # as a reader would put it; empty where there is none

    @property
    def text(self) -> str:
        return f"{self.meaning} Default: {self.default}." if self.default else self.meaning


_STUDY = {
    "name": Described("Names the study's folder under `outputs/`.", "the file's name"),
    "model": Described(
        "A Hub id, a folder, or a file: `.gguf`, `.onnx`, or a saved estimator. A file on the Hub is `owner/repo/file`."
    ),
    "reference": Described(
        "The variant that the others are compared with. Name one, or write a new one here.",
        "the most precise that fits in memory",
    ),
    "device": Described("Where variants run: `cpu`, `cuda` or `metal`.", "`cpu`"),
    "query_prefix": Described(
        'What an embedding model reads before each query, such as `"query: "`.', "the model's own"
    ),
    "document_prefix": Described(
        'What it reads before each document of a `retrieval` set, such as `"passage: "`.', "the model's own"
    ),
    "variants": Described(
        "The precisions, models and endpoints to measure.",
        "`[q8_0, q4_k_m]`, and `onnx-int8` for an encoder; ONNX alone where there is no GGUF",
    ),
    "sets": Described(
        "The data that quality is measured on.",
        "a built-in text named `text`: 16 windows, or 400 paragraphs for an encoder",
    ),
    "gates": Described("How much quality a variant may lose.", "one on each set's main metric"),
    "early_stop": Described(
        "Ends each variant's scoring where its gates are settled.",
        "false; true for a language model on the built-in text, unless there is a `baseline`",
    ),
    "search": Described(
        "Looks for a cheaper deployment than the listed variants: `true`, or its keys.", "false"
    ),
    "workload": Described("Your traffic: a rate, a request log or a bulk job.", "`{rate: 0.1/s}`"),
    "slo": Described("Latency targets, and the share of requests that may fail."),
    "speed": Described("How speed is measured, and the engine's settings."),
    "confirm": Described(
        "The most time for serving the recommendation, to check it. `false` turns that off.", "`2min`"
    ),
    "machine": Described("The machine that this run measures, and its price.", "`local`, with no price"),
    "nodes": Described("The kinds of node in a Ray cluster. Only `evalkit run --ray` reads them."),
    "offers": Described("Other ways to serve: rented or owned machines, and hosted APIs."),
    "price_lists": Described(
        "Files or https addresses of prices, searched in order before the built-in catalog."
    ),
    "availability": Described("Spare machines, and what must hold after a failure."),
    "growth": Described("Yearly traffic growth for the five-year cost: `20%`, or `[10%, 50%]`.", "0"),
    "max_utilization": Described("How busy a replica may be at the peak. Bulk jobs run flat out.", "0.7"),
    "routing": Described("How requests reach replicas: `round_robin` or `random`.", "`round_robin`"),
    "self_hosted_only": Described("Rules out hosted APIs.", "false"),
    "report": Described("What the report may show."),
    "baseline": Described("A run folder that each new run is compared with."),
    "keep": Described("How many dated run folders stay, besides pinned ones.", "all"),
    "seed": Described("Seeds the shuffle of each set, and the arrival of requests.", "0"),
    "trust_remote_code": Described("Lets a model, or a Hub user's `evaluate` module, run its code.", "false"),
    "allow_conversion_faults": Described(
        "Measures a variant even if it fails the conversion check.", "false"
    ),
    "llama_cpp_source": Described("A local copy of llama-cpp-python's source, to convert models offline."),
    "services": Described(
        "Several studies under one bill, by name. Each is a study file, or a study in place."
    ),
    "chain": Described("The services that one user request calls, in order."),
    "share_machines": Described("Lets the services of the chain share machines.", "true"),
}

_VARIANT = {
    "name": Described("Its name in the results.", "its precision, or an endpoint's `model`"),
    "precision": Described(
        "Any type that llama.cpp writes, from `f32` to `iq1_s`; `fp32`, `bf16`, `fp16`, `int8` or `nf4`; "
        "`onnx-fp32` or `onnx-int8`; `openvino-fp32`, `openvino-bf16` or `openvino-int8`; or `native`.",
        "a GGUF file's own",
    ),
    "runtime": Described(
        "`llama.cpp`, `transformers`, `onnx`, `openvino`, `native`, `python` or `endpoint`.",
        "follows from the other keys",
    ),
    "model": Described(
        "Its own model. For an endpoint, the server's name for the model.",
        "the study's; none for an endpoint",
    ),
    "device": Described("Where this variant runs.", "the study's"),
    "gpu_layers": Described("How many layers go on the GPU. The output layer counts as one.", "all"),
    "gpus_per_replica": Described(
        "How many GPUs its layers are split over, on CUDA.", "that of `machine`, or 1"
    ),
    "kv_cache": Described(
        "The KV cache's type: `f32`, `f16`, `bf16`, `q8_0`, `q5_1`, `q5_0`, `q4_1` or `q4_0`.", "`f16`"
    ),
    "prompt_cache": Described(
        "Time, simulate and deploy it with llama-server's prompt cache on, which reads a shared prefix once.",
        "`false`",
    ),
    "imatrix": Described(
        "An importance matrix from llama-imatrix, in either format. The smallest types need one."
    ),
    "calibration": Described(
        "A text to compute the importance matrix from, on the CPU. For static int8, items like the set's. "
        "`held-out` takes the items that the sets hold out."
    ),
    "tensors": Described(
        "Types for the tensors whose names match these patterns, in place of the precision's own."
    ),
    "slots": Described("Its own `speed.slots`.", "the study's"),
    "threads": Described(
        "The CPU threads of each of its processes.", "the study's, shared among the processes"
    ),
    "processes": Described("How many replicas of it run on one machine, on a CPU.", "1"),
    "step_tokens": Described("Its own `speed.step_tokens`.", "the study's"),
    "batch_wait": Described("Its own `speed.batch_wait`.", "the study's"),
    "python": Described("Your own function that loads a model, as in `serving.py:load`."),
    "calibration_windows": Described("How many windows of the calibration text are used.", "16"),
    "query_prefix": Described('This variant\'s own prefix. `""` is none.', "the study's"),
    "document_prefix": Described('This variant\'s own prefix. `""` is none.', "the study's"),
    "system": Described('Its own system message. `""` takes the set\'s away.', "each set's"),
    "template": Described("Its own template of the prompt.", "each set's"),
    "few_shot": Described("Its own number of solved examples before each prompt.", "each set's"),
    "thinking": Described(
        "Whether the model reasons before it answers.", "as its chat template or server has it"
    ),
    "endpoint": Described("The address of an OpenAI-compatible server, up to and including `/v1`."),
    "api": Described("The route that generates answers: `chat` or `completions`.", "`chat`"),
    "task": Described(
        "`generate` or `embed`.", "`embed` beside an embedding model, or a `similarity` or `retrieval` set"
    ),
    "api_key_env": Described("The name of the environment variable that holds the API key."),
    "launch": Described("A command that starts the server."),
    "same_model_as": Described(
        "The variant whose model the server or function runs, by its name or as `reference`.",
        "the one whose file `launch` names",
    ),
    "timeout": Described("How long one request may take, or a launched server to become ready.", "`120s`"),
    "max_spend": Described(
        "The most US dollars to spend in one run folder, at its offer's token prices.", "1"
    ),
    "extra_body": Described(
        "Fields for every request, such as `{reasoning_effort: low}`. They override evalkit's sampling and length."
    ),
}

_SET = {
    "name": Described("Its name in gates and results.", "the file's name"),
    "kind": Described(
        "The task: `text`, `choice`, `generate`, `classify`, `similarity`, `retrieval`, `rerank`, `image` or `table`."
    ),
    "hold_out": Described(
        "Items that the verdict leaves out, to calibrate and to search on. "
        "A quarter at most; of a text, its last paragraphs.",
        "32 where a variant is calibrated on them; a search chooses its own",
    ),
    "top": Described("How many documents of a retrieval set's folder are reranked for each query.", "20"),
    "first_stage": Described(
        "A table of your own search's results on that folder: `query_id`, `corpus_id`, and `rank` or `score`.",
        "BM25",
    ),
    "path": Described("A file or folder, an `hf://` file, or a `builtin:` set."),
    "limit": Described("How many items to score; for a language model on a text, how many windows.", "all"),
    "order": Described("Which items come first: `shuffle`, by the study's `seed`, or `file`.", "`shuffle`"),
    "columns": Described("Your file's names for the columns, such as `{text: Message}`."),
    "window": Described("The tokens in each window of a `text` set.", "512"),
    "metrics": Described(
        "What a `generate` set is scored by. The first gets the default gate.",
        "`[f1, exact_match, rouge_l, chrf]`; for JSON and tool calls, `[json_match, json_fields, valid_json]`",
    ),
    "schema": Described(
        "A JSON Schema that the answers on a `generate` set must fit: a file, or written in place."
    ),
    "max_tokens": Described("The longest answer on a `generate` set, reasoning included.", "128"),
    "stop": Described('On a `generate` set, an answer ends before the first of these texts: `["\\n"]`.'),
    "template": Described("The prompt, with `{column}` for a column's value.", "by the kind"),
    "few_shot": Described("How many solved examples go before each prompt.", "0"),
    "chat": Described(
        "Whether prompts go through the model's chat template, if it has one.", "true only for `generate`"
    ),
    "system": Described("A system message. Without `chat`, it is plain text before the prompt."),
    "answer_base": Described("Whether a `choice` set's answers count from 0 or 1, where both would fit."),
    "labels": Described(
        "The model's word for each label of a `classify` set, such as `{0: negative, 1: positive}`.",
        "the label, with spaces for underscores",
    ),
}

_GATE = {
    "set": Described("The name of the set that is judged."),
    "metric": Described("One of that set's metrics."),
    "within": Described(
        "How much worse than the reference is acceptable: `0.02` in the metric's unit, or `2%` of its value."
    ),
    "at_least": Described("The lowest acceptable value, whatever the reference scores."),
    "at_most": Described("The highest acceptable value, whatever the reference scores."),
}

_WORKLOAD = {
    "rate": Described("The usual request rate, such as `2/s`.", "`0.1/s`"),
    "peak": Described("The highest rate, which the fleet is sized for.", "`rate`"),
    "hours_per_week": Described("The hours in which `rate` holds. No requests come outside them.", "168"),
    "log": Described("A file with a row for each request, or with totals for each period."),
    "columns": Described("Your log's names for `time`, `requests`, `input_tokens` and `output_tokens`."),
    "date_order": Described("`day_first` or `month_first`, where the log's dates could be either."),
    "time_unit": Described("`s`, `ms`, `us` or `ns`, where the log's times count from its start."),
    "bulk": Described("A batch job with a deadline."),
    "scale": Described("Multiplies the traffic, peak included. A log's bursts keep their length.", "1"),
    "input_tokens": Described("The tokens in each prompt.", "128"),
    "output_tokens": Described("The tokens in each answer.", "32"),
    "shared_prefix": Described(
        "The tokens at the start of every input that all requests share. They are part of the input's tokens.",
        "what the log or the prompts show",
    ),
    "prompts": Described("The name of a set whose prompts and answers are like your requests."),
    "lengths": Described(
        "Where token counts come from: `log`, `prompts` or `typed`. It is `none` for images and rows.",
        "the first that has any",
    ),
}

_BULK = {
    "items": Described("The number of requests in the job."),
    "deadline": Described("The time in which the job must finish."),
    "every": Described("How often the job runs.", "once a month"),
}

_TARGETS = {
    "ttft": "The longest time to first token, at that percentile.",
    "tpot": "The longest time per output token after the first, at that percentile.",
    "latency": "The longest time for a whole answer, at that percentile.",
}
_SLO = {
    **{f"{name}_p{percent}": Described(text) for name, text in _TARGETS.items() for percent in (50, 95, 99)},
    "error_rate": Described("The share of requests that may fail or be rejected.", "1%"),
}

_SPEED = {
    "budget": Described(
        "The mean time for a variant, loading included. A very short one may overrun.", "`120s`"
    ),
    "sweeps": Described("Whether to try several thread counts, concurrencies and batch sizes.", "true"),
    "threads": Described("The number of CPU threads.", "the sweep's best, or one per core"),
    "slots": Described(
        "How many requests a replica works on at once.",
        "4; 16 for encoders and functions, 64 for rows, 1 for a reranker",
    ),
    "context": Described(
        "The most tokens in a request, prompt and answer together.",
        "the longest request but for outliers, rounded up to a multiple of 256",
    ),
    "step_tokens": Described("The most tokens in one forward pass.", "2048"),
    "batch_wait": Described("How long an idle engine waits for a fuller batch.", "0"),
    "max_requests": Described("The most requests in one trial.", "2000"),
    "failover": Described("Kills each launched server under load and times its recovery.", "false"),
    "watts": Described("The machine's power under load, used where energy cannot be measured."),
}

_AVAILABILITY = {
    "spares": Described("Machines to pay for on top of those needed.", "0"),
    "after_failure": Described("The share of the peak to carry with one machine down."),
    "recovery": Described(
        "The longest time to recover, judged by the failover drill or else the cold start."
    ),
}

_MACHINE = {
    "name": Described("Its name in the results.", "`local`, or an offer's `catalog` id"),
    "catalog": Described("An id in a price list, which fills in the keys that you leave out."),
    "price": Described("The rent for one machine, such as `20/month` or `0.526/hour`."),
    "source": Described("Where the price came from, for the report."),
    "date": Described("When the price was quoted, such as `2025-03-14`."),
    "billing_step": Described("The unit that running time is rounded up to, such as `1h`."),
    "spot": Described("Rents at the spot price, for bulk jobs only. Lost work is not priced.", "false"),
    "scale_to_zero": Described("Stops the machine, and its bill, while it is idle."),
    "autoscale": Described(
        "Also prices a fleet that follows the log: `true`, or its keys. It needs `cold_start`."
    ),
    "share": Described("Pays for, and uses, only this part of a machine's time. Its `ram` counts whole."),
    "owned": Described("The costs of a machine that you buy, in place of `price`."),
    "cold_start": Described("The time that a stopped machine takes to answer again.", "the measured one"),
    "vcpus": Described("The number of virtual CPUs."),
    "cpu_baseline": Described("The share of its CPU that a burstable plan sustains, such as `20%`."),
    "ram": Described("Its memory, such as `8GB`."),
    "gpu": Described("The GPU's model, such as `T4` or `RTX 4090`."),
    "gpus": Described("The number of GPUs that the price is for.", "1"),
    "gpus_per_replica": Described(
        "How many of them one replica is split over.", "in an estimate, the cheapest; else 1"
    ),
    "gpu_memory": Described("One GPU's memory, such as `24GB`.", "that of `gpu`"),
    "memory_bandwidth": Described("Its memory bandwidth, such as `936GB/s`.", "that of `gpu`"),
    "tflops": Described("One GPU's dense fp16 TFLOPS.", "that of `gpu`"),
    "assume": Described(
        "Gates to take on trust where nothing was measured: `quality`, `memory`, `latency`, `availability`."
    ),
}

_OFFER = {
    "variant": Described("The variant that the offer serves.", "on a machine, every local variant"),
    "capacity": Described("The rate that one machine sustains, if you know it, such as `20/s`."),
    "llama_bench": Described("A file from `llama-bench -o json` on that machine. It times one stream."),
    "vllm_bench": Described("A file or a folder of results from `vllm bench serve` on that machine."),
    "engine": Described(
        "What would serve the model there: `vllm` or `llama.cpp`.", "follows from the other keys"
    ),
    "precision": Described(
        "For vLLM `bf16`, `fp16`, `fp8`, `int4` or `fp4`; for llama.cpp a GGUF type.",
        "the model's own for vLLM; else the variants', or `q8_0`",
    ),
    "terraform": Described(
        "A folder of `.tf` files, or the JSON of `terraform show -json`. Its machines become offers."
    ),
    "resources": Described("The addresses in `terraform` to take. `*` stands for anything.", "all"),
    "input_price": Described("A hosted API's price for prompt tokens, such as `0.15/Mtok`."),
    "output_price": Described("A hosted API's price for answer tokens."),
    "tiers": Described("Its prices for long prompts."),
    "batch_input_price": Described(
        "Its price for prompt tokens in a bulk job with a deadline of 24 h or more."
    ),
    "cached_input_price": Described("Its price for prompt tokens that its cache serves."),
    "cache_write_price": Described("Its price for prompt tokens that it puts in its cache.", "`input_price`"),
    "cache_min_tokens": Described(
        "The shortest prefix that it caches.", "any length; 1,024 with a price list's rate"
    ),
    "batch_output_price": Described("Its price for answer tokens in such a job."),
    "request_price": Described(
        "Its fee for each request, such as `5/1k requests`, alone or on top of its token prices."
    ),
    "mode": Described("The work that it does, such as `generate` (or `chat`), `embed` or `rerank`.", "any"),
    "max_input_tokens": Described("The longest prompt that it takes."),
    "max_output_tokens": Described("The longest answer that it gives."),
}

_TIER = {
    "above": Described("The tier is for requests with more input tokens than this, such as `200k`."),
    "input_price": Described(
        "The price for all the prompt tokens of such a request.", "that of the tier below"
    ),
    "output_price": Described("The price for all its answer tokens.", "that of the tier below"),
}

_NODE = {
    "name": Described("The kind's name as a machine in the results."),
    "resource": Described("The Ray resource that marks nodes of this kind.", "the name"),
    "device": Described("Takes the place of the study's `device` on these nodes.", "the study's"),
}

_OWNED = {
    "purchase": Described("The price of one machine, in US dollars."),
    "replace_after": Described("How long a machine lasts until it is bought again.", "3 years"),
    "watts": Described("One machine's power. It needs `energy_price`."),
    "energy_price": Described("US dollars per kWh, or a range such as `[0.10, 0.30]`."),
    "cooling": Described("Power for cooling, on top of the machine's own, such as `40%`.", "0"),
    "support": Described("Support for each machine, such as `50/month`.", "0"),
    "software": Described("Software for each machine.", "0"),
    "engineering": Described("Staff cost for the whole fleet.", "0"),
}

# By the name of each part of the schema.
DESCRIPTIONS = {
    "Study": _STUDY,
    "Variant": _VARIANT,
    "SetSpec": _SET,
    "Gate": _GATE,
    "Workload": _WORKLOAD,
    "Bulk": _BULK,
    "Slo": _SLO,
    "Speed": _SPEED,
    "Availability": _AVAILABILITY,
    "Machine": _MACHINE,
    "Offer": _MACHINE | _OFFER,
    "NodeKind": _MACHINE | _NODE,
    "Search": {"budget": Described("The most time for the search.", "`10min`")},
    "Owned": _OWNED,
    "Tier": _TIER,
    "ScaleToZero": {"idle": Described("How long the machine stays up after its last request.")},
    "Autoscale": {
        "min": Described("The fewest machines, without spares.", "1"),
        "idle": Described("How long a machine stays after it was last needed.", "`5min`"),
    },
    "Link": {
        "service": Described("One of `services`."),
        "calls": Described("How often one user request calls it. With 0.3, three in ten do.", "1"),
        "parallel": Described("Whether those calls are made at once, and not one after another.", "false"),
    },
    "ReportSettings": {"texts": Described("False leaves out your prompts and the answers.", "true")},
}
