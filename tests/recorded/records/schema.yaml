$defs:
  Autoscale:
    additionalProperties: false
    properties:
      idle: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: How long a machine stays after it was last needed. Default: `5min`.}'
      min: '{anyOf: [{maximum: 100000, minimum: 1, type: integer}, {type: null}], description: The fewest machines, without spares. Default: 1.}'
    title: Autoscale
    type: object
  Availability:
    additionalProperties: false
    properties:
      after_failure: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: The share of the peak to carry with one machine down.}'
      recovery: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time to recover, judged by the failover drill or else the cold start.}'
      spares: '{anyOf: [{maximum: 1000, minimum: 0, type: integer}, {type: null}], description: Machines to pay for on top of those needed. Default: 0.}'
    title: Availability
    type: object
  Bulk:
    additionalProperties: false
    description: A job of `items` requests that must be done within `deadline`, once in `every`.
    properties:
      deadline: '{anyOf: [{pattern: \\d, type: string}, {const: 0}], description: The time in which the job must finish., examples: [500ms, 2s, 8h]}'
      every: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: How often the job runs. Default: once a month.}'
      items: '{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], description: The number of requests in the job., examples: [20k]}'
    required:
    - items
    - deadline
    title: Bulk
    type: object
  Gate:
    additionalProperties: false
    properties:
      at_least: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: The lowest acceptable value, whatever the reference scores.}'
      at_most: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: The highest acceptable value, whatever the reference scores.}'
      metric: '{description: One of that set''s metrics., examples: [accuracy, accuracy_norm, bits_per_byte, bleu, chrf, cosine_to_reference, exact_match, f1, final_number, flip_rate, flips_to_right, flips_to_wrong, json_fields, json_match, kl_divergence, kl_divergence_p99, macro_f1, mrr_at_10, ndcg_at_10, ndcg_at_10_reference_index, perplexity, recall_at_10, recall_at_100, rmse, rmse_to_reference, roc_auc, rouge_l, spearman, top1_agreement, valid_json, valid_schema], type: [string, number]}'
      set: '{description: The name of the set that is judged., maxLength: 100, minLength: 1, type: [string, number]}'
      within: '{anyOf: [{anyOf: [{type: number}, {type: [string, number]}, {type: null}]}, {type: null}], description: How much worse than the reference is acceptable: `0.02` in the metric''s unit, or `2%` of its value.}'
    required:
    - set
    - metric
    title: Gate
    type: object
  Link:
    additionalProperties: false
    properties:
      calls: '{anyOf: [{exclusiveMinimum: 0, maximum: 20, type: number}, {type: null}], description: How often one user request calls it. With 0.3, three in ten do. Default: 1.}'
      parallel: '{anyOf: [{type: boolean}, {type: null}], description: Whether those calls are made at once, and not one after another. Default: false.}'
      service: '{description: One of `services`., maxLength: 100, minLength: 1, type: [string, number]}'
    required:
    - service
    title: Link
    type: object
  Machine:
    additionalProperties: false
    description: The machine that this run measures.
    properties:
      assume: '{anyOf: [{items: {anyOf: [{enum: [quality, memory, latency, availability]}, {pattern: ^([qQ][uU][aA][lL][iI][tT][yY]|[mM][eE][mM][oO][rR][yY]|[lL][aA][tT][eE][nN][cC][yY]|[aA][vV][aA][iI][lL][aA][bB][iI][lL][iI][tT][yY])$, type: string}]}, type: array}, {type: null}], description: Gates to take on trust where nothing was measured: `quality`, `memory`, `latency`, `availability`.}'
      autoscale: '{anyOf: [{anyOf: [{$ref: #/$defs/Autoscale}, {type: null}]}, {type: null}, {type: boolean}], description: Also prices a fleet that follows the log: `true`, or its keys. It needs `cold_start`.}'
      billing_step: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The unit that running time is rounded up to, such as `1h`.}'
      catalog: '{anyOf: [{type: [string, number]}, {type: null}], description: An id in a price list, which fills in the keys that you leave out.}'
      cold_start: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The time that a stopped machine takes to answer again. Default: the measured one.}'
      cpu_baseline: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: The share of its CPU that a burstable plan sustains, such as `20%`.}'
      date: '{anyOf: [{format: date, type: string}, {type: null}], description: When the price was quoted, such as `2025-03-14`.}'
      gpu: '{anyOf: [{type: [string, number]}, {type: null}], description: The GPU''s model, such as `T4` or `RTX 4090`.}'
      gpu_memory: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}], description: One GPU''s memory, such as `24GB`. Default: that of `gpu`.}'
      gpus: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}], description: The number of GPUs that the price is for. Default: 1.}'
      gpus_per_replica: '{anyOf: [{exclusiveMinimum: 0, maximum: 16, type: integer}, {type: null}], description: How many of them one replica is split over. Default: in an estimate, the cheapest; else 1.}'
      memory_bandwidth: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [936GB/s]}, {type: null}], description: Its memory bandwidth, such as `936GB/s`. Default: that of `gpu`.}'
      name: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: Its name in the results. Default: `local`, or an offer''s `catalog` id.}'
      owned: '{anyOf: [{$ref: #/$defs/Owned}, {type: null}], description: The costs of a machine that you buy, in place of `price`.}'
      price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}], description: The rent for one machine, such as `20/month` or `0.526/hour`.}'
      ram: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}], description: Its memory, such as `8GB`.}'
      scale_to_zero: '{anyOf: [{$ref: #/$defs/ScaleToZero}, {type: null}], description: Stops the machine, and its bill, while it is idle.}'
      share: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: Pays for, and uses, only this part of a machine''s time. Its `ram` counts whole.}'
      source: '{anyOf: [{type: [string, number]}, {type: null}], description: Where the price came from, for the report.}'
      spot: '{anyOf: [{type: boolean}, {type: null}], description: Rents at the spot price, for bulk jobs only. Lost work is not priced. Default: false.}'
      tflops: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}], description: One GPU''s dense fp16 TFLOPS. Default: that of `gpu`.}'
      vcpus: '{anyOf: [{exclusiveMinimum: 0, maximum: 4096, type: number}, {type: null}], description: The number of virtual CPUs.}'
    title: Machine
    type: object
  NodeKind:
    additionalProperties: false
    description: A priced machine. Only `evalkit run --ray` reads these, and the first then stands for `machine`.
    properties:
      assume: '{anyOf: [{items: {anyOf: [{enum: [quality, memory, latency, availability]}, {pattern: ^([qQ][uU][aA][lL][iI][tT][yY]|[mM][eE][mM][oO][rR][yY]|[lL][aA][tT][eE][nN][cC][yY]|[aA][vV][aA][iI][lL][aA][bB][iI][lL][iI][tT][yY])$, type: string}]}, type: array}, {type: null}], description: Gates to take on trust where nothing was measured: `quality`, `memory`, `latency`, `availability`.}'
      autoscale: '{anyOf: [{anyOf: [{$ref: #/$defs/Autoscale}, {type: null}]}, {type: null}, {type: boolean}], description: Also prices a fleet that follows the log: `true`, or its keys. It needs `cold_start`.}'
      billing_step: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The unit that running time is rounded up to, such as `1h`.}'
      catalog: '{anyOf: [{type: [string, number]}, {type: null}], description: An id in a price list, which fills in the keys that you leave out.}'
      cold_start: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The time that a stopped machine takes to answer again. Default: the measured one.}'
      cpu_baseline: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: The share of its CPU that a burstable plan sustains, such as `20%`.}'
      date: '{anyOf: [{format: date, type: string}, {type: null}], description: When the price was quoted, such as `2025-03-14`.}'
      device: '{anyOf: [{anyOf: [{enum: [cpu, cuda, metal]}, {pattern: ^([cC][pP][uU]|[cC][uU][dD][aA]|[mM][eE][tT][aA][lL])$, type: string}]}, {type: null}], description: Takes the place of the study''s `device` on these nodes. Default: the study''s.}'
      gpu: '{anyOf: [{type: [string, number]}, {type: null}], description: The GPU''s model, such as `T4` or `RTX 4090`.}'
      gpu_memory: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}], description: One GPU''s memory, such as `24GB`. Default: that of `gpu`.}'
      gpus: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}], description: The number of GPUs that the price is for. Default: 1.}'
      gpus_per_replica: '{anyOf: [{exclusiveMinimum: 0, maximum: 16, type: integer}, {type: null}], description: How many of them one replica is split over. Default: in an estimate, the cheapest; else 1.}'
      memory_bandwidth: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [936GB/s]}, {type: null}], description: Its memory bandwidth, such as `936GB/s`. Default: that of `gpu`.}'
      name: '{description: The kind''s name as a machine in the results., maxLength: 100, minLength: 1, type: [string, number]}'
      owned: '{anyOf: [{$ref: #/$defs/Owned}, {type: null}], description: The costs of a machine that you buy, in place of `price`.}'
      price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}], description: The rent for one machine, such as `20/month` or `0.526/hour`.}'
      ram: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}], description: Its memory, such as `8GB`.}'
      resource: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: The Ray resource that marks nodes of this kind. Default: the name.}'
      scale_to_zero: '{anyOf: [{$ref: #/$defs/ScaleToZero}, {type: null}], description: Stops the machine, and its bill, while it is idle.}'
      share: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: Pays for, and uses, only this part of a machine''s time. Its `ram` counts whole.}'
      source: '{anyOf: [{type: [string, number]}, {type: null}], description: Where the price came from, for the report.}'
      spot: '{anyOf: [{type: boolean}, {type: null}], description: Rents at the spot price, for bulk jobs only. Lost work is not priced. Default: false.}'
      tflops: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}], description: One GPU''s dense fp16 TFLOPS. Default: that of `gpu`.}'
      vcpus: '{anyOf: [{exclusiveMinimum: 0, maximum: 4096, type: number}, {type: null}], description: The number of virtual CPUs.}'
    required:
    - name
    title: NodeKind
    type: object
  Offer:
    additionalProperties: false
    properties:
      assume: '{anyOf: [{items: {anyOf: [{enum: [quality, memory, latency, availability]}, {pattern: ^([qQ][uU][aA][lL][iI][tT][yY]|[mM][eE][mM][oO][rR][yY]|[lL][aA][tT][eE][nN][cC][yY]|[aA][vV][aA][iI][lL][aA][bB][iI][lL][iI][tT][yY])$, type: string}]}, type: array}, {type: null}], description: Gates to take on trust where nothing was measured: `quality`, `memory`, `latency`, `availability`.}'
      autoscale: '{anyOf: [{anyOf: [{$ref: #/$defs/Autoscale}, {type: null}]}, {type: null}, {type: boolean}], description: Also prices a fleet that follows the log: `true`, or its keys. It needs `cold_start`.}'
      batch_input_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}], description: Its price for prompt tokens in a bulk job with a deadline of 24 h or more.}'
      batch_output_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}], description: Its price for answer tokens in such a job.}'
      billing_step: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The unit that running time is rounded up to, such as `1h`.}'
      cache_min_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The shortest prefix that it caches. Default: any length; 1,024 with a price list''s rate.}'
      cache_write_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}], description: Its price for prompt tokens that it puts in its cache. Default: `input_price`.}'
      cached_input_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}], description: Its price for prompt tokens that its cache serves.}'
      capacity: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [2/s, 30/min, 10k/day]}, {type: null}], description: The rate that one machine sustains, if you know it, such as `20/s`.}'
      catalog: '{anyOf: [{type: [string, number]}, {type: null}], description: An id in a price list, which fills in the keys that you leave out.}'
      cold_start: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The time that a stopped machine takes to answer again. Default: the measured one.}'
      cpu_baseline: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: The share of its CPU that a burstable plan sustains, such as `20%`.}'
      date: '{anyOf: [{format: date, type: string}, {type: null}], description: When the price was quoted, such as `2025-03-14`.}'
      engine: '{anyOf: [{enum: [vllm, llama.cpp], type: string}, {type: null}, {type: string}], description: What would serve the model there: `vllm` or `llama.cpp`. Default: follows from the other keys.}'
      gpu: '{anyOf: [{type: [string, number]}, {type: null}], description: The GPU''s model, such as `T4` or `RTX 4090`.}'
      gpu_memory: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}], description: One GPU''s memory, such as `24GB`. Default: that of `gpu`.}'
      gpus: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}], description: The number of GPUs that the price is for. Default: 1.}'
      gpus_per_replica: '{anyOf: [{exclusiveMinimum: 0, maximum: 16, type: integer}, {type: null}], description: How many of them one replica is split over. Default: in an estimate, the cheapest; else 1.}'
      input_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}], description: A hosted API''s price for prompt tokens, such as `0.15/Mtok`.}'
      llama_bench: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A file from `llama-bench -o json` on that machine. It times one stream.}'
      max_input_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The longest prompt that it takes.}'
      max_output_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The longest answer that it gives.}'
      memory_bandwidth: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [936GB/s]}, {type: null}], description: Its memory bandwidth, such as `936GB/s`. Default: that of `gpu`.}'
      mode: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: The work that it does, such as `generate` (or `chat`), `embed` or `rerank`. Default: any.}'
      name: '{description: Its name in the results. Default: `local`, or an offer''s `catalog` id., maxLength: 100, minLength: 1, type: [string, number]}'
      output_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}], description: A hosted API''s price for answer tokens.}'
      owned: '{anyOf: [{$ref: #/$defs/Owned}, {type: null}], description: The costs of a machine that you buy, in place of `price`.}'
      precision: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: For vLLM `bf16`, `fp16`, `fp8`, `int4` or `fp4`; for llama.cpp a GGUF type. Default: the model''s own for vLLM; else the variants'', or `q8_0`.}'
      price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}], description: The rent for one machine, such as `20/month` or `0.526/hour`.}'
      ram: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}], description: Its memory, such as `8GB`.}'
      request_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [5/1k requests]}, {type: null}], description: Its fee for each request, such as `5/1k requests`, alone or on top of its token prices.}'
      resources: '{anyOf: [{items: {maxLength: 100, minLength: 1, type: [string, number]}, type: array}, {type: null}, {type: string}], description: The addresses in `terraform` to take. `*` stands for anything. Default: all.}'
      scale_to_zero: '{anyOf: [{$ref: #/$defs/ScaleToZero}, {type: null}], description: Stops the machine, and its bill, while it is idle.}'
      share: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: Pays for, and uses, only this part of a machine''s time. Its `ram` counts whole.}'
      source: '{anyOf: [{type: [string, number]}, {type: null}], description: Where the price came from, for the report.}'
      spot: '{anyOf: [{type: boolean}, {type: null}], description: Rents at the spot price, for bulk jobs only. Lost work is not priced. Default: false.}'
      terraform: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A folder of `.tf` files, or the JSON of `terraform show -json`. Its machines become offers.}'
      tflops: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}], description: One GPU''s dense fp16 TFLOPS. Default: that of `gpu`.}'
      tiers: '{anyOf: [{items: {$ref: #/$defs/Tier}, type: array}, {type: null}], description: Its prices for long prompts.}'
      variant: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: The variant that the offer serves. Default: on a machine, every local variant.}'
      vcpus: '{anyOf: [{exclusiveMinimum: 0, maximum: 4096, type: number}, {type: null}], description: The number of virtual CPUs.}'
      vllm_bench: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A file or a folder of results from `vllm bench serve` on that machine.}'
    title: Offer
    type: object
  Owned:
    additionalProperties: false
    description: A machine that is bought. Engineering time is for the whole fleet, and the rest for each machine.
    properties:
      cooling: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {exclusiveMaximum: 1, minimum: 0, type: number}], examples: [20%]}, {type: null}], description: Power for cooling, on top of the machine''s own, such as `40%`. Default: 0.}'
      energy_price: '{anyOf: [{anyOf: [{maxItems: 2, minItems: 2, prefixItems: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}, {anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}], type: array}, {anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}]}, {type: null}], description: US dollars per kWh, or a range such as `[0.10, 0.30]`.}'
      engineering: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}], description: Staff cost for the whole fleet. Default: 0.}'
      purchase: '{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], description: The price of one machine, in US dollars., examples: [$12k]}'
      replace_after: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: How long a machine lasts until it is bought again. Default: 3 years.}'
      software: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}], description: Software for each machine. Default: 0.}'
      support: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}], description: Support for each machine, such as `50/month`. Default: 0.}'
      watts: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}], description: One machine''s power. It needs `energy_price`.}'
    required:
    - purchase
    title: Owned
    type: object
  ReportSettings:
    additionalProperties: false
    properties:
      texts: '{anyOf: [{type: boolean}, {type: null}], description: False leaves out your prompts and the answers. Default: true.}'
    title: ReportSettings
    type: object
  ScaleToZero:
    additionalProperties: false
    properties:
      idle: '{anyOf: [{pattern: \\d, type: string}, {const: 0}], description: How long the machine stays up after its last request., examples: [500ms, 2s, 8h]}'
    required:
    - idle
    title: ScaleToZero
    type: object
  Search:
    additionalProperties: false
    properties:
      budget: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The most time for the search. Default: `10min`.}'
    title: Search
    type: object
  SetSpec:
    additionalProperties: false
    properties:
      answer_base: '{anyOf: [{enum: [0, 1], type: integer}, {type: null}], description: Whether a `choice` set''s answers count from 0 or 1, where both would fit.}'
      chat: '{anyOf: [{type: boolean}, {type: null}], description: Whether prompts go through the model''s chat template, if it has one. Default: true only for `generate`.}'
      columns: '{anyOf: [{additionalProperties: {type: [string, number]}, type: object}, {type: null}], description: Your file''s names for the columns, such as `{text: Message}`.}'
      few_shot: '{anyOf: [{minimum: 0, type: integer}, {type: null}], description: How many solved examples go before each prompt. Default: 0.}'
      first_stage: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A table of your own search''s results on that folder: `query_id`, `corpus_id`, and `rank` or `score`. Default: BM25.}'
      hold_out: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: Items that the verdict leaves out, to calibrate and to search on. A quarter at most; of a text, its last paragraphs. Default: 32 where a variant is calibrated on them; a search chooses its own.}'
      kind: '{anyOf: [{enum: [text, choice, generate, classify, similarity, retrieval, rerank, image, table]}, {pattern: ^([tT][eE][xX][tT]|[cC][hH][oO][iI][cC][eE]|[gG][eE][nN][eE][rR][aA][tT][eE]|[cC][lL][aA][sS][sS][iI][fF][yY]|[sS][iI][mM][iI][lL][aA][rR][iI][tT][yY]|[rR][eE][tT][rR][iI][eE][vV][aA][lL]|[rR][eE][rR][aA][nN][kK]|[iI][mM][aA][gG][eE]|[tT][aA][bB][lL][eE])$, type: string}], description: The task: `text`, `choice`, `generate`, `classify`, `similarity`, `retrieval`, `rerank`, `image` or `table`.}'
      labels: '{anyOf: [{additionalProperties: {type: [string, number]}, type: object}, {type: null}], description: The model''s word for each label of a `classify` set, such as `{0: negative, 1: positive}`. Default: the label, with spaces for underscores.}'
      limit: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: How many items to score; for a language model on a text, how many windows. Default: all.}'
      max_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The longest answer on a `generate` set, reasoning included. Default: 128.}'
      metrics: '{anyOf: [{items: {anyOf: [{type: string}, {additionalProperties: false, properties: {better: {description: Which way its scores improve., enum: [higher, lower]}, bounds: {description: The least and the most that it returns. By default, [0, 1]., type: array}, function: {description: Its file and name, as in scores.py:my_score., type: string}}, required: [function, better], type: object}]}, minItems: 1, type: array}, {type: null}], description: What a `generate` set is scored by. The first gets the default gate. Default: `[f1, exact_match, rouge_l, chrf]`; for JSON and tool calls, `[json_match, json_fields, valid_json]`.}'
      name: '{description: Its name in gates and results. Default: the file''s name., maxLength: 100, minLength: 1, type: [string, number]}'
      order: '{anyOf: [{anyOf: [{enum: [shuffle, file]}, {pattern: ^([sS][hH][uU][fF][fF][lL][eE]|[fF][iI][lL][eE])$, type: string}]}, {type: null}], description: Which items come first: `shuffle`, by the study''s `seed`, or `file`. Default: `shuffle`.}'
      path: '{description: A file or folder, an `hf://` file, or a `builtin:` set., minLength: 1, type: [string, number]}'
      schema: '{anyOf: [{type: [string, object]}, {type: null}], description: A JSON Schema that the answers on a `generate` set must fit: a file, or written in place.}'
      stop: '{anyOf: [{items: {minLength: 1, type: [string, number]}, type: array}, {type: null}], description: On a `generate` set, an answer ends before the first of these texts: `[\\\n\]`.}'
      system: '{anyOf: [{type: [string, number]}, {type: null}], description: A system message. Without `chat`, it is plain text before the prompt.}'
      template: '{anyOf: [{type: [string, number]}, {type: null}], description: The prompt, with `{column}` for a column''s value. Default: by the kind.}'
      top: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: How many documents of a retrieval set''s folder are reranked for each query. Default: 20.}'
      window: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The tokens in each window of a `text` set. Default: 512.}'
    required:
    - kind
    - path
    title: SetSpec
    type: object
  Slo:
    additionalProperties: false
    properties:
      error_rate: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: The share of requests that may fail or be rejected. Default: 1%.}'
      latency_p50: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time for a whole answer, at that percentile.}'
      latency_p95: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time for a whole answer, at that percentile.}'
      latency_p99: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time for a whole answer, at that percentile.}'
      tpot_p50: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time per output token after the first, at that percentile.}'
      tpot_p95: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time per output token after the first, at that percentile.}'
      tpot_p99: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time per output token after the first, at that percentile.}'
      ttft_p50: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time to first token, at that percentile.}'
      ttft_p95: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time to first token, at that percentile.}'
      ttft_p99: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The longest time to first token, at that percentile.}'
    title: Slo
    type: object
  Speed:
    additionalProperties: false
    description: How the speed stage measures, and the engine settings that a deployment would repeat.
    properties:
      batch_wait: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: How long an idle engine waits for a fuller batch. Default: 0.}'
      budget: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: The mean time for a variant, loading included. A very short one may overrun. Default: `120s`.}'
      context: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The most tokens in a request, prompt and answer together. Default: the longest request but for outliers, rounded up to a multiple of 256.}'
      failover: '{anyOf: [{type: boolean}, {type: null}], description: Kills each launched server under load and times its recovery. Default: false.}'
      max_requests: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The most requests in one trial. Default: 2000.}'
      slots: '{anyOf: [{exclusiveMinimum: 0, maximum: 256, type: integer}, {type: null}], description: How many requests a replica works on at once. Default: 4; 16 for encoders and functions, 64 for rows, 1 for a reranker.}'
      step_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The most tokens in one forward pass. Default: 2048.}'
      sweeps: '{anyOf: [{type: boolean}, {type: null}], description: Whether to try several thread counts, concurrencies and batch sizes. Default: true.}'
      threads: '{anyOf: [{exclusiveMinimum: 0, maximum: 1024, type: integer}, {type: null}], description: The number of CPU threads. Default: the sweep''s best, or one per core.}'
      watts: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}], description: The machine''s power under load, used where energy cannot be measured.}'
    title: Speed
    type: object
  Tier:
    additionalProperties: false
    description: The prices of all the tokens of a request whose input is longer than `above`.
    properties:
      above: '{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], description: The tier is for requests with more input tokens than this, such as `200k`., examples: [20k]}'
      input_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}], description: The price for all the prompt tokens of such a request. Default: that of the tier below.}'
      output_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}], description: The price for all its answer tokens. Default: that of the tier below.}'
    required:
    - above
    title: Tier
    type: object
  Variant:
    additionalProperties: false
    properties:
      api: '{anyOf: [{enum: [chat, completions], type: string}, {type: null}], description: The route that generates answers: `chat` or `completions`. Default: `chat`.}'
      api_key_env: '{anyOf: [{anyOf: [{type: [string, number]}, {type: null}]}, {type: null}], description: The name of the environment variable that holds the API key.}'
      batch_wait: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: Its own `speed.batch_wait`. Default: the study''s.}'
      calibration: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A text to compute the importance matrix from, on the CPU. For static int8, items like the set''s. `held-out` takes the items that the sets hold out.}'
      calibration_windows: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}], description: How many windows of the calibration text are used. Default: 16.}'
      device: '{anyOf: [{anyOf: [{enum: [cpu, cuda, metal]}, {pattern: ^([cC][pP][uU]|[cC][uU][dD][aA]|[mM][eE][tT][aA][lL])$, type: string}]}, {type: null}], description: Where this variant runs. Default: the study''s.}'
      document_prefix: '{anyOf: [{type: [string, number]}, {type: null}], description: This variant''s own prefix. `\\` is none. Default: the study''s.}'
      endpoint: '{anyOf: [{anyOf: [{type: [string, number]}, {type: null}]}, {type: null}], description: The address of an OpenAI-compatible server, up to and including `/v1`.}'
      extra_body: '{anyOf: [{additionalProperties: true, type: object}, {type: null}], description: Fields for every request, such as `{reasoning_effort: low}`. They override evalkit''s sampling and length.}'
      few_shot: '{anyOf: [{anyOf: [{minimum: 0, type: integer}, {additionalProperties: {minimum: 0, type: integer}, type: object}]}, {type: null}], description: Its own number of solved examples before each prompt. Default: each set''s.}'
      gpu_layers: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}], description: How many layers go on the GPU. The output layer counts as one. Default: all.}'
      gpus_per_replica: '{anyOf: [{exclusiveMinimum: 0, maximum: 16, type: integer}, {type: null}], description: How many GPUs its layers are split over, on CUDA. Default: that of `machine`, or 1.}'
      imatrix: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: An importance matrix from llama-imatrix, in either format. The smallest types need one.}'
      kv_cache: '{anyOf: [{anyOf: [{enum: [f32, f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0]}, {pattern: ^([fF][33][22]|[fF][11][66]|[bB][fF][11][66]|[qQ][88][-_][00]|[qQ][55][-_][11]|[qQ][55][-_][00]|[qQ][44][-_][11]|[qQ][44][-_][00])$, type: string}]}, {type: null}], description: The KV cache''s type: `f32`, `f16`, `bf16`, `q8_0`, `q5_1`, `q5_0`, `q4_1` or `q4_0`. Default: `f16`.}'
      launch: '{anyOf: [{anyOf: [{items: {type: [string, number]}, minItems: 1, type: array}, {type: null}]}, {type: null}, {type: string}], description: A command that starts the server.}'
      max_spend: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}, {type: null}], description: The most US dollars to spend in one run folder, at its offer''s token prices. Default: 1.}'
      model: '{anyOf: [{type: [string, number]}, {type: null}], description: Its own model. For an endpoint, the server''s name for the model. Default: the study''s; none for an endpoint.}'
      name: '{description: Its name in the results. Default: its precision, or an endpoint''s `model`., maxLength: 100, minLength: 1, type: [string, number]}'
      precision: '{anyOf: [{anyOf: [{anyOf: [{enum: [fp32, bf16, fp16, int8, nf4, f32, f16, q8_0, q6_k, q5_1, q5_0, q5_k_m, q5_k_s, q4_1, q4_0, q4_k_m, q4_k_s, iq4_nl, iq4_xs, q3_k_l, q3_k_m, q3_k_s, iq3_m, iq3_s, iq3_xs, iq3_xxs, q2_k, q2_k_s, iq2_m, iq2_s, iq2_xs, iq2_xxs, iq1_m, iq1_s, tq2_0, tq1_0, mxfp4_moe, q1_0, q2_0, onnx-fp32, onnx-int8, openvino-fp32, openvino-bf16, openvino-int8, native, q3_k, q4_k, q5_k, float32, float16, bfloat16]}, {pattern: ^([fF][pP][33][22]|[bB][fF][11][66]|[fF][pP][11][66]|[iI][nN][tT][88]|[nN][fF][44]|[fF][33][22]|[fF][11][66]|[qQ][88][-_][00]|[qQ][66][-_][kK]|[qQ][55][-_][11]|[qQ][55][-_][00]|[qQ][55][-_][kK][-_][mM]|[qQ][55][-_][kK][-_][sS]|[qQ][44][-_][11]|[qQ][44][-_][00]|[qQ][44][-_][kK][-_][mM]|[qQ][44][-_][kK][-_][sS]|[iI][qQ][44][-_][nN][lL]|[iI][qQ][44][-_][xX][sS]|[qQ][33][-_][kK][-_][lL]|[qQ][33][-_][kK][-_][mM]|[qQ][33][-_][kK][-_][sS]|[iI][qQ][33][-_][mM]|[iI][qQ][33][-_][sS]|[iI][qQ][33][-_][xX][sS]|[iI][qQ][33][-_][xX][xX][sS]|[qQ][22][-_][kK]|[qQ][22][-_][kK][-_][sS]|[iI][qQ][22][-_][mM]|[iI][qQ][22][-_][sS]|[iI][qQ][22][-_][xX][sS]|[iI][qQ][22][-_][xX][xX][sS]|[iI][qQ][11][-_][mM]|[iI][qQ][11][-_][sS]|[tT][qQ][22][-_][00]|[tT][qQ][11][-_][00]|[mM][xX][fF][pP][44][-_][mM][oO][eE]|[qQ][11][-_][00]|[qQ][22][-_][00]|[oO][nN][nN][xX][--][fF][pP][33][22]|[oO][nN][nN][xX][--][iI][nN][tT][88]|[oO][pP][eE][nN][vV][iI][nN][oO][--][fF][pP][33][22]|[oO][pP][eE][nN][vV][iI][nN][oO][--][bB][fF][11][66]|[oO][pP][eE][nN][vV][iI][nN][oO][--][iI][nN][tT][88]|[nN][aA][tT][iI][vV][eE]|[qQ][33][-_][kK]|[qQ][44][-_][kK]|[qQ][55][-_][kK]|[fF][lL][oO][aA][tT][33][22]|[fF][lL][oO][aA][tT][11][66]|[bB][fF][lL][oO][aA][tT][11][66])$, type: string}]}, {pattern: ^([uU][dD][-_][iItT]?[qQ]\\d\\w+|[qQ]\\d_[kK]_([xX]{1,2}[lL]|[lL])|([mM][xX]|[nN][vV])[fF][pP]4)$, type: string}]}, {type: null}], description: Any type that llama.cpp writes, from `f32` to `iq1_s`; `fp32`, `bf16`, `fp16`, `int8` or `nf4`; `onnx-fp32` or `onnx-int8`; `openvino-fp32`, `openvino-bf16` or `openvino-int8`; or `native`. Default: a GGUF file''s own.}'
      processes: '{anyOf: [{exclusiveMinimum: 0, maximum: 256, type: integer}, {type: null}], description: How many replicas of it run on one machine, on a CPU. Default: 1.}'
      prompt_cache: '{anyOf: [{type: boolean}, {type: null}], description: Time, simulate and deploy it with llama-server''s prompt cache on, which reads a shared prefix once. Default: `false`.}'
      python: '{anyOf: [{anyOf: [{type: [string, number]}, {type: null}]}, {type: null}], description: Your own function that loads a model, as in `serving.py:load`.}'
      query_prefix: '{anyOf: [{type: [string, number]}, {type: null}], description: This variant''s own prefix. `\\` is none. Default: the study''s.}'
      runtime: '{description: `llama.cpp`, `transformers`, `onnx`, `openvino`, `native`, `python` or `endpoint`. Default: follows from the other keys., enum: [llama.cpp, native, onnx, openvino, python, transformers, endpoint], type: string}'
      same_model_as: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: The variant whose model the server or function runs, by its name or as `reference`. Default: the one whose file `launch` names.}'
      slots: '{anyOf: [{exclusiveMinimum: 0, maximum: 256, type: integer}, {type: null}], description: Its own `speed.slots`. Default: the study''s.}'
      step_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: Its own `speed.step_tokens`. Default: the study''s.}'
      system: '{anyOf: [{anyOf: [{type: [string, number]}, {additionalProperties: {type: [string, number]}, type: object}]}, {type: null}], description: Its own system message. `\\` takes the set''s away. Default: each set''s.}'
      task: '{anyOf: [{enum: [generate, embed], type: string}, {type: null}], description: `generate` or `embed`. Default: `embed` beside an embedding model, or a `similarity` or `retrieval` set.}'
      template: '{anyOf: [{anyOf: [{type: [string, number]}, {additionalProperties: {type: [string, number]}, type: object}]}, {type: null}], description: Its own template of the prompt. Default: each set''s.}'
      tensors: '{anyOf: [{additionalProperties: {type: [string, number]}, type: object}, {type: null}], description: Types for the tensors whose names match these patterns, in place of the precision''s own.}'
      thinking: '{anyOf: [{type: boolean}, {type: null}], description: Whether the model reasons before it answers. Default: as its chat template or server has it.}'
      threads: '{anyOf: [{exclusiveMinimum: 0, maximum: 1024, type: integer}, {type: null}], description: The CPU threads of each of its processes. Default: the study''s, shared among the processes.}'
      timeout: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}], description: How long one request may take, or a launched server to become ready. Default: `120s`.}'
    title: Variant
    type: object
  Workload:
    additionalProperties: false
    properties:
      bulk: '{anyOf: [{$ref: #/$defs/Bulk}, {type: null}], description: A batch job with a deadline.}'
      columns: '{anyOf: [{additionalProperties: {type: [string, number]}, type: object}, {type: null}], description: Your log''s names for `time`, `requests`, `input_tokens` and `output_tokens`.}'
      date_order: '{anyOf: [{enum: [day_first, month_first], type: string}, {type: null}], description: `day_first` or `month_first`, where the log''s dates could be either.}'
      hours_per_week: '{anyOf: [{exclusiveMinimum: 0, maximum: 168, type: number}, {type: null}], description: The hours in which `rate` holds. No requests come outside them. Default: 168.}'
      input_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The tokens in each prompt. Default: 128.}'
      lengths: '{anyOf: [{anyOf: [{enum: [log, prompts, typed, none]}, {pattern: ^([lL][oO][gG]|[pP][rR][oO][mM][pP][tT][sS]|[tT][yY][pP][eE][dD]|[nN][oO][nN][eE])$, type: string}]}, {type: null}], description: Where token counts come from: `log`, `prompts` or `typed`. It is `none` for images and rows. Default: the first that has any.}'
      log: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A file with a row for each request, or with totals for each period.}'
      output_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The tokens in each answer. Default: 32.}'
      peak: '{anyOf: [{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [2/s, 30/min, 10k/day]}, {type: null}]}, {type: null}], description: The highest rate, which the fleet is sized for. Default: `rate`.}'
      prompts: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: The name of a set whose prompts and answers are like your requests.}'
      rate: '{anyOf: [{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [2/s, 30/min, 10k/day]}, {type: null}]}, {type: null}], description: The usual request rate, such as `2/s`. Default: `0.1/s`.}'
      scale: '{anyOf: [{exclusiveMinimum: 0, maximum: 1000000.0, type: number}, {type: null}], description: Multiplies the traffic, peak included. A log''s bursts keep their length. Default: 1.}'
      shared_prefix: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}], description: The tokens at the start of every input that all requests share. They are part of the input''s tokens. Default: what the log or the prompts show.}'
      time_unit: '{anyOf: [{enum: [s, ms, us, ns], type: string}, {type: null}], description: `s`, `ms`, `us` or `ns`, where the log''s times count from its start.}'
    title: Workload
    type: object
$schema: https://json-schema.org/draft/2020-12/schema
additionalProperties: false
properties:
  allow_conversion_faults: '{anyOf: [{type: boolean}, {type: null}], description: Measures a variant even if it fails the conversion check. Default: false.}'
  availability: '{anyOf: [{$ref: #/$defs/Availability}, {type: null}], description: Spare machines, and what must hold after a failure.}'
  baseline: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A run folder that each new run is compared with.}'
  chain: '{anyOf: [{items: {anyOf: [{type: string}, {$ref: #/$defs/Link}]}, maxItems: 8, type: array}, {type: null}], description: The services that one user request calls, in order.}'
  confirm: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {type: boolean}], examples: [2min]}, {type: null}], description: The most time for serving the recommendation, to check it. `false` turns that off. Default: `2min`.}'
  device: '{anyOf: [{anyOf: [{enum: [cpu, cuda, metal]}, {pattern: ^([cC][pP][uU]|[cC][uU][dD][aA]|[mM][eE][tT][aA][lL])$, type: string}]}, {type: null}], description: Where variants run: `cpu`, `cuda` or `metal`. Default: `cpu`.}'
  document_prefix: '{anyOf: [{type: [string, number]}, {type: null}], description: What it reads before each document of a `retrieval` set, such as `\passage: \`. Default: the model''s own.}'
  early_stop: '{anyOf: [{type: boolean}, {type: null}], description: Ends each variant''s scoring where its gates are settled. Default: false; true for a language model on the built-in text, unless there is a `baseline`.}'
  gates: '{anyOf: [{items: {$ref: #/$defs/Gate}, type: array}, {type: null}], description: How much quality a variant may lose. Default: one on each set''s main metric.}'
  growth: '{anyOf: [{anyOf: [{maxItems: 2, minItems: 2, prefixItems: [{anyOf: [{pattern: \\d, type: string}, {exclusiveMaximum: 1, minimum: 0, type: number}], examples: [20%]}, {anyOf: [{pattern: \\d, type: string}, {exclusiveMaximum: 1, minimum: 0, type: number}], examples: [20%]}], type: array}, {anyOf: [{pattern: \\d, type: string}, {exclusiveMaximum: 1, minimum: 0, type: number}], examples: [20%]}]}, {type: null}], description: Yearly traffic growth for the five-year cost: `20%`, or `[10%, 50%]`. Default: 0.}'
  keep: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}], description: How many dated run folders stay, besides pinned ones. Default: all.}'
  llama_cpp_source: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A local copy of llama-cpp-python''s source, to convert models offline.}'
  machine: '{anyOf: [{$ref: #/$defs/Machine}, {type: null}], description: The machine that this run measures, and its price. Default: `local`, with no price.}'
  max_utilization: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: How busy a replica may be at the peak. Bulk jobs run flat out. Default: 0.7.}'
  model: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A Hub id, a folder, or a file: `.gguf`, `.onnx`, or a saved estimator. A file on the Hub is `owner/repo/file`.}'
  name: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: Names the study''s folder under `outputs/`. Default: the file''s name.}'
  nodes: '{anyOf: [{items: {$ref: #/$defs/NodeKind}, type: array}, {type: null}], description: The kinds of node in a Ray cluster. Only `evalkit run --ray` reads them.}'
  offers: '{anyOf: [{items: {anyOf: [{type: string}, {$ref: #/$defs/Offer}]}, type: array}, {type: null}], description: Other ways to serve: rented or owned machines, and hosted APIs.}'
  price_lists: '{anyOf: [{items: {minLength: 1, type: [string, number]}, type: array}, {type: null}], description: Files or https addresses of prices, searched in order before the built-in catalog.}'
  query_prefix: '{anyOf: [{type: [string, number]}, {type: null}], description: What an embedding model reads before each query, such as `\query: \`. Default: the model''s own.}'
  reference: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}, {$ref: #/$defs/Variant}], description: The variant that the others are compared with. Name one, or write a new one here. Default: the most precise that fits in memory.}'
  report: '{anyOf: [{$ref: #/$defs/ReportSettings}, {type: null}], description: What the report may show.}'
  routing: '{anyOf: [{anyOf: [{enum: [round_robin, random]}, {pattern: ^([rR][oO][uU][nN][dD][-_][rR][oO][bB][iI][nN]|[rR][aA][nN][dD][oO][mM])$, type: string}]}, {type: null}], description: How requests reach replicas: `round_robin` or `random`. Default: `round_robin`.}'
  search: '{anyOf: [{anyOf: [{$ref: #/$defs/Search}, {type: null}]}, {type: null}, {type: boolean}, {pattern: \\d, type: string}], description: Looks for a cheaper deployment than the listed variants: `true`, or its keys. Default: false.}'
  seed: '{anyOf: [{minimum: 0, type: integer}, {type: null}], description: Seeds the shuffle of each set, and the arrival of requests. Default: 0.}'
  self_hosted_only: '{anyOf: [{type: boolean}, {type: null}], description: Rules out hosted APIs. Default: false.}'
  services: '{anyOf: [{additionalProperties: {anyOf: [{type: string}, {$ref: #}]}, maxProperties: 20, type: object}, {type: null}], description: Several studies under one bill, by name. Each is a study file, or a study in place.}'
  sets: '{anyOf: [{items: {$ref: #/$defs/SetSpec}, type: array}, {type: null}], description: The data that quality is measured on. Default: a built-in text named `text`: 16 windows, or 400 paragraphs for an encoder.}'
  share_machines: '{anyOf: [{type: boolean}, {type: null}], description: Lets the services of the chain share machines. Default: true.}'
  slo: '{anyOf: [{$ref: #/$defs/Slo}, {type: null}], description: Latency targets, and the share of requests that may fail.}'
  speed: '{anyOf: [{$ref: #/$defs/Speed}, {type: null}], description: How speed is measured, and the engine''s settings.}'
  trust_remote_code: '{anyOf: [{type: boolean}, {type: null}], description: Lets a model, or a Hub user''s `evaluate` module, run its code. Default: false.}'
  variants: '{anyOf: [{items: {anyOf: [{anyOf: [{anyOf: [{enum: [fp32, bf16, fp16, int8, nf4, f32, f16, q8_0, q6_k, q5_1, q5_0, q5_k_m, q5_k_s, q4_1, q4_0, q4_k_m, q4_k_s, iq4_nl, iq4_xs, q3_k_l, q3_k_m, q3_k_s, iq3_m, iq3_s, iq3_xs, iq3_xxs, q2_k, q2_k_s, iq2_m, iq2_s, iq2_xs, iq2_xxs, iq1_m, iq1_s, tq2_0, tq1_0, mxfp4_moe, q1_0, q2_0, onnx-fp32, onnx-int8, openvino-fp32, openvino-bf16, openvino-int8, native, q3_k, q4_k, q5_k, float32, float16, bfloat16]}, {pattern: ^([fF][pP][33][22]|[bB][fF][11][66]|[fF][pP][11][66]|[iI][nN][tT][88]|[nN][fF][44]|[fF][33][22]|[fF][11][66]|[qQ][88][-_][00]|[qQ][66][-_][kK]|[qQ][55][-_][11]|[qQ][55][-_][00]|[qQ][55][-_][kK][-_][mM]|[qQ][55][-_][kK][-_][sS]|[qQ][44][-_][11]|[qQ][44][-_][00]|[qQ][44][-_][kK][-_][mM]|[qQ][44][-_][kK][-_][sS]|[iI][qQ][44][-_][nN][lL]|[iI][qQ][44][-_][xX][sS]|[qQ][33][-_][kK][-_][lL]|[qQ][33][-_][kK][-_][mM]|[qQ][33][-_][kK][-_][sS]|[iI][qQ][33][-_][mM]|[iI][qQ][33][-_][sS]|[iI][qQ][33][-_][xX][sS]|[iI][qQ][33][-_][xX][xX][sS]|[qQ][22][-_][kK]|[qQ][22][-_][kK][-_][sS]|[iI][qQ][22][-_][mM]|[iI][qQ][22][-_][sS]|[iI][qQ][22][-_][xX][sS]|[iI][qQ][22][-_][xX][xX][sS]|[iI][qQ][11][-_][mM]|[iI][qQ][11][-_][sS]|[tT][qQ][22][-_][00]|[tT][qQ][11][-_][00]|[mM][xX][fF][pP][44][-_][mM][oO][eE]|[qQ][11][-_][00]|[qQ][22][-_][00]|[oO][nN][nN][xX][--][fF][pP][33][22]|[oO][nN][nN][xX][--][iI][nN][tT][88]|[oO][pP][eE][nN][vV][iI][nN][oO][--][fF][pP][33][22]|[oO][pP][eE][nN][vV][iI][nN][oO][--][bB][fF][11][66]|[oO][pP][eE][nN][vV][iI][nN][oO][--][iI][nN][tT][88]|[nN][aA][tT][iI][vV][eE]|[qQ][33][-_][kK]|[qQ][44][-_][kK]|[qQ][55][-_][kK]|[fF][lL][oO][aA][tT][33][22]|[fF][lL][oO][aA][tT][11][66]|[bB][fF][lL][oO][aA][tT][11][66])$, type: string}]}, {pattern: ^([uU][dD][-_][iItT]?[qQ]\\d\\w+|[qQ]\\d_[kK]_([xX]{1,2}[lL]|[lL])|([mM][xX]|[nN][vV])[fF][pP]4)$, type: string}]}, {pattern: (\\.[gG][gG][uU][fF]|/.+:[\\w.-]+)(@.+)?$, type: string}, {$ref: #/$defs/Variant}]}, type: array}, {type: null}, {type: string}], description: The precisions, models and endpoints to measure. Default: `[q8_0, q4_k_m]`, and `onnx-int8` for an encoder; ONNX alone where there is no GGUF.}'
  workload: '{anyOf: [{$ref: #/$defs/Workload}, {type: null}], description: Your traffic: a rate, a request log or a bulk job. Default: `{rate: 0.1/s}`.}'
title: evalkit study
type: object
