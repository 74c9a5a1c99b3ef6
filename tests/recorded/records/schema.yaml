$defs:
  Availability:
    additionalProperties: false
    properties:
      after_failure: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      recovery: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      spares: '{anyOf: [{maximum: 1000, minimum: 0, type: integer}, {type: null}]}'
    title: Availability
    type: object
  Bulk:
    additionalProperties: false
    description: A job of `items` requests that must be done within `deadline`, once in `every`.
    properties:
      deadline: '{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}'
      every: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      items: '{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}'
    required:
    - items
    - deadline
    title: Bulk
    type: object
  Gate:
    additionalProperties: false
    properties:
      at_least: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      at_most: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      metric: '{examples: [accuracy, accuracy_norm, bits_per_byte, bleu, chrf, cosine_to_reference, exact_match, f1, final_number, flip_rate, flips_to_right, flips_to_wrong, kl_divergence, kl_divergence_p99, macro_f1, ndcg_at_10, ndcg_at_10_reference_index, perplexity, recall_at_10, recall_at_100, rouge_l, spearman, top1_agreement, valid_json], type: [string, number]}'
      set: '{maxLength: 100, minLength: 1, type: [string, number]}'
      within: '{anyOf: [{anyOf: [{type: number}, {type: [string, number]}, {type: null}]}, {type: null}]}'
    required:
    - set
    - metric
    title: Gate
    type: object
  Machine:
    additionalProperties: false
    description: The machine that this run measures.
    properties:
      assume: '{anyOf: [{items: {anyOf: [{enum: [quality, memory, latency, availability]}, {pattern: ^([qQ][uU][aA][lL][iI][tT][yY]|[mM][eE][mM][oO][rR][yY]|[lL][aA][tT][eE][nN][cC][yY]|[aA][vV][aA][iI][lL][aA][bB][iI][lL][iI][tT][yY])$, type: string}]}, type: array}, {type: null}]}'
      billing_step: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      catalog: '{anyOf: [{type: [string, number]}, {type: null}]}'
      cold_start: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      cpu_baseline: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      date: '{anyOf: [{format: date, type: string}, {type: null}]}'
      gpu: '{anyOf: [{type: [string, number]}, {type: null}]}'
      gpu_memory: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}]}'
      gpus: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}]}'
      memory_bandwidth: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [936GB/s]}, {type: null}]}'
      name: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}]}'
      owned: '{anyOf: [{$ref: #/$defs/Owned}, {type: null}]}'
      price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}]}'
      ram: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}]}'
      scale_to_zero: '{anyOf: [{$ref: #/$defs/ScaleToZero}, {type: null}]}'
      share: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      source: '{anyOf: [{type: [string, number]}, {type: null}]}'
      spot: '{anyOf: [{type: boolean}, {type: null}]}'
      tflops: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}]}'
      vcpus: '{anyOf: [{exclusiveMinimum: 0, maximum: 4096, type: number}, {type: null}]}'
    title: Machine
    type: object
  NodeKind:
    additionalProperties: false
    description: A priced machine. Only `evalkit run --ray` reads these, and the first then stands for `machine`.
    properties:
      assume: '{anyOf: [{items: {anyOf: [{enum: [quality, memory, latency, availability]}, {pattern: ^([qQ][uU][aA][lL][iI][tT][yY]|[mM][eE][mM][oO][rR][yY]|[lL][aA][tT][eE][nN][cC][yY]|[aA][vV][aA][iI][lL][aA][bB][iI][lL][iI][tT][yY])$, type: string}]}, type: array}, {type: null}]}'
      billing_step: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      catalog: '{anyOf: [{type: [string, number]}, {type: null}]}'
      cold_start: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      cpu_baseline: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      date: '{anyOf: [{format: date, type: string}, {type: null}]}'
      device: '{anyOf: [{anyOf: [{enum: [cpu, cuda, metal]}, {pattern: ^([cC][pP][uU]|[cC][uU][dD][aA]|[mM][eE][tT][aA][lL])$, type: string}]}, {type: null}]}'
      gpu: '{anyOf: [{type: [string, number]}, {type: null}]}'
      gpu_memory: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}]}'
      gpus: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}]}'
      memory_bandwidth: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [936GB/s]}, {type: null}]}'
      name: '{maxLength: 100, minLength: 1, type: [string, number]}'
      owned: '{anyOf: [{$ref: #/$defs/Owned}, {type: null}]}'
      price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}]}'
      ram: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}]}'
      resource: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}]}'
      scale_to_zero: '{anyOf: [{$ref: #/$defs/ScaleToZero}, {type: null}]}'
      share: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      source: '{anyOf: [{type: [string, number]}, {type: null}]}'
      spot: '{anyOf: [{type: boolean}, {type: null}]}'
      tflops: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}]}'
      vcpus: '{anyOf: [{exclusiveMinimum: 0, maximum: 4096, type: number}, {type: null}]}'
    required:
    - name
    title: NodeKind
    type: object
  Offer:
    additionalProperties: false
    properties:
      assume: '{anyOf: [{items: {anyOf: [{enum: [quality, memory, latency, availability]}, {pattern: ^([qQ][uU][aA][lL][iI][tT][yY]|[mM][eE][mM][oO][rR][yY]|[lL][aA][tT][eE][nN][cC][yY]|[aA][vV][aA][iI][lL][aA][bB][iI][lL][iI][tT][yY])$, type: string}]}, type: array}, {type: null}]}'
      billing_step: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      capacity: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [2/s, 30/min, 10k/day]}, {type: null}]}'
      catalog: '{anyOf: [{type: [string, number]}, {type: null}]}'
      cold_start: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      cpu_baseline: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      date: '{anyOf: [{format: date, type: string}, {type: null}]}'
      gpu: '{anyOf: [{type: [string, number]}, {type: null}]}'
      gpu_memory: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}]}'
      gpus: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}]}'
      input_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}]}'
      llama_bench: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}]}'
      memory_bandwidth: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [936GB/s]}, {type: null}]}'
      name: '{maxLength: 100, minLength: 1, type: [string, number]}'
      output_price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [0.15/Mtok]}, {type: null}]}'
      owned: '{anyOf: [{$ref: #/$defs/Owned}, {type: null}]}'
      price: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}]}'
      ram: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [512MB, 8GB]}, {type: null}]}'
      scale_to_zero: '{anyOf: [{$ref: #/$defs/ScaleToZero}, {type: null}]}'
      share: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      source: '{anyOf: [{type: [string, number]}, {type: null}]}'
      spot: '{anyOf: [{type: boolean}, {type: null}]}'
      tflops: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}]}'
      variant: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}]}'
      vcpus: '{anyOf: [{exclusiveMinimum: 0, maximum: 4096, type: number}, {type: null}]}'
    title: Offer
    type: object
  Owned:
    additionalProperties: false
    description: A machine that is bought. Engineering time is for the whole fleet, and the rest for each machine.
    properties:
      cooling: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {exclusiveMaximum: 1, minimum: 0, type: number}], examples: [20%]}, {type: null}]}'
      energy_price: '{anyOf: [{anyOf: [{maxItems: 2, minItems: 2, prefixItems: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}, {anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}], type: array}, {anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}]}, {type: null}]}'
      engineering: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}]}'
      purchase: '{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}'
      replace_after: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      software: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}]}'
      support: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [20/month, 0.526/hour]}, {type: null}]}'
      watts: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}]}'
    required:
    - purchase
    title: Owned
    type: object
  ReportSettings:
    additionalProperties: false
    properties:
      texts: '{anyOf: [{type: boolean}, {type: null}]}'
    title: ReportSettings
    type: object
  ScaleToZero:
    additionalProperties: false
    properties:
      idle: '{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}'
    required:
    - idle
    title: ScaleToZero
    type: object
  SetSpec:
    additionalProperties: false
    properties:
      answer_base: '{anyOf: [{enum: [0, 1], type: integer}, {type: null}]}'
      chat: '{anyOf: [{type: boolean}, {type: null}]}'
      columns: '{anyOf: [{additionalProperties: {type: [string, number]}, type: object}, {type: null}]}'
      few_shot: '{anyOf: [{minimum: 0, type: integer}, {type: null}]}'
      kind: '{anyOf: [{enum: [text, choice, generate, classify, similarity, retrieval]}, {pattern: ^([tT][eE][xX][tT]|[cC][hH][oO][iI][cC][eE]|[gG][eE][nN][eE][rR][aA][tT][eE]|[cC][lL][aA][sS][sS][iI][fF][yY]|[sS][iI][mM][iI][lL][aA][rR][iI][tT][yY]|[rR][eE][tT][rR][iI][eE][vV][aA][lL])$, type: string}]}'
      labels: '{anyOf: [{additionalProperties: {type: [string, number]}, type: object}, {type: null}]}'
      limit: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}]}'
      max_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}]}'
      metrics: '{anyOf: [{items: {type: [string, number]}, minItems: 1, type: array}, {type: null}]}'
      name: '{maxLength: 100, minLength: 1, type: [string, number]}'
      order: '{anyOf: [{anyOf: [{enum: [shuffle, file]}, {pattern: ^([sS][hH][uU][fF][fF][lL][eE]|[fF][iI][lL][eE])$, type: string}]}, {type: null}]}'
      path: '{minLength: 1, type: [string, number]}'
      stop: '{anyOf: [{items: {minLength: 1, type: [string, number]}, type: array}, {type: null}]}'
      system: '{anyOf: [{type: [string, number]}, {type: null}]}'
      template: '{anyOf: [{type: [string, number]}, {type: null}]}'
      window: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}]}'
    required:
    - kind
    - path
    title: SetSpec
    type: object
  Slo:
    additionalProperties: false
    properties:
      error_rate: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}]}'
      latency_p50: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      latency_p95: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      latency_p99: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      tpot_p50: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      tpot_p95: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      tpot_p99: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      ttft_p50: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      ttft_p95: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      ttft_p99: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
    title: Slo
    type: object
  Speed:
    additionalProperties: false
    description: How the speed stage measures, and the engine settings that a deployment would repeat.
    properties:
      batch_wait: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      budget: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
      context: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}]}'
      failover: '{anyOf: [{type: boolean}, {type: null}]}'
      max_requests: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}]}'
      slots: '{anyOf: [{exclusiveMinimum: 0, maximum: 256, type: integer}, {type: null}]}'
      step_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}]}'
      sweeps: '{anyOf: [{type: boolean}, {type: null}]}'
      threads: '{anyOf: [{exclusiveMinimum: 0, maximum: 1024, type: integer}, {type: null}]}'
      watts: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [1.2k]}, {type: null}]}'
    title: Speed
    type: object
  Variant:
    additionalProperties: false
    properties:
      api: '{anyOf: [{enum: [chat, completions], type: string}, {type: null}]}'
      api_key_env: '{anyOf: [{anyOf: [{type: [string, number]}, {type: null}]}, {type: null}]}'
      calibration: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}]}'
      calibration_windows: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}]}'
      device: '{anyOf: [{anyOf: [{enum: [cpu, cuda, metal]}, {pattern: ^([cC][pP][uU]|[cC][uU][dD][aA]|[mM][eE][tT][aA][lL])$, type: string}]}, {type: null}]}'
      endpoint: '{anyOf: [{anyOf: [{type: [string, number]}, {type: null}]}, {type: null}]}'
      extra_body: '{anyOf: [{additionalProperties: true, type: object}, {type: null}]}'
      gpu_layers: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}]}'
      imatrix: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}]}'
      kv_cache: '{anyOf: [{anyOf: [{enum: [f32, f16, bf16, q8_0, q5_1, q5_0, q4_1, q4_0]}, {pattern: ^([fF][33][22]|[fF][11][66]|[bB][fF][11][66]|[qQ][88][-_][00]|[qQ][55][-_][11]|[qQ][55][-_][00]|[qQ][44][-_][11]|[qQ][44][-_][00])$, type: string}]}, {type: null}]}'
      launch: '{anyOf: [{anyOf: [{items: {type: [string, number]}, minItems: 1, type: array}, {type: null}]}, {type: null}, {type: string}]}'
      max_spend: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [$12k]}, {type: null}]}'
      model: '{anyOf: [{type: [string, number]}, {type: null}]}'
      name: '{maxLength: 100, minLength: 1, type: [string, number]}'
      precision: '{anyOf: [{anyOf: [{enum: [fp32, bf16, fp16, int8, nf4, f32, f16, q8_0, q6_k, q5_1, q5_0, q5_k_m, q5_k_s, q4_1, q4_0, q4_k_m, q4_k_s, iq4_nl, iq4_xs, q3_k_l, q3_k_m, q3_k_s, iq3_m, iq3_s, iq3_xs, iq3_xxs, q2_k, q2_k_s, iq2_m, iq2_s, iq2_xs, iq2_xxs, iq1_m, iq1_s, tq2_0, tq1_0, mxfp4_moe, q1_0, q2_0, q3_k, q4_k, q5_k, float32, float16, bfloat16]}, {pattern: ^([fF][pP][33][22]|[bB][fF][11][66]|[fF][pP][11][66]|[iI][nN][tT][88]|[nN][fF][44]|[fF][33][22]|[fF][11][66]|[qQ][88][-_][00]|[qQ][66][-_][kK]|[qQ][55][-_][11]|[qQ][55][-_][00]|[qQ][55][-_][kK][-_][mM]|[qQ][55][-_][kK][-_][sS]|[qQ][44][-_][11]|[qQ][44][-_][00]|[qQ][44][-_][kK][-_][mM]|[qQ][44][-_][kK][-_][sS]|[iI][qQ][44][-_][nN][lL]|[iI][qQ][44][-_][xX][sS]|[qQ][33][-_][kK][-_][lL]|[qQ][33][-_][kK][-_][mM]|[qQ][33][-_][kK][-_][sS]|[iI][qQ][33][-_][mM]|[iI][qQ][33][-_][sS]|[iI][qQ][33][-_][xX][sS]|[iI][qQ][33][-_][xX][xX][sS]|[qQ][22][-_][kK]|[qQ][22][-_][kK][-_][sS]|[iI][qQ][22][-_][mM]|[iI][qQ][22][-_][sS]|[iI][qQ][22][-_][xX][sS]|[iI][qQ][22][-_][xX][xX][sS]|[iI][qQ][11][-_][mM]|[iI][qQ][11][-_][sS]|[tT][qQ][22][-_][00]|[tT][qQ][11][-_][00]|[mM][xX][fF][pP][44][-_][mM][oO][eE]|[qQ][11][-_][00]|[qQ][22][-_][00]|[qQ][33][-_][kK]|[qQ][44][-_][kK]|[qQ][55][-_][kK]|[fF][lL][oO][aA][tT][33][22]|[fF][lL][oO][aA][tT][11][66]|[bB][fF][lL][oO][aA][tT][11][66])$, type: string}]}, {type: null}]}'
      runtime: '{enum: [llama.cpp, transformers, endpoint], type: string}'
      task: '{anyOf: [{enum: [generate, embed], type: string}, {type: null}]}'
      timeout: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [500ms, 2s, 8h]}, {type: null}]}'
    title: Variant
    type: object
  Workload:
    additionalProperties: false
    properties:
      bulk: '{anyOf: [{$ref: #/$defs/Bulk}, {type: null}]}'
      columns: '{anyOf: [{additionalProperties: {type: [string, number]}, type: object}, {type: null}]}'
      date_order: '{anyOf: [{enum: [day_first, month_first], type: string}, {type: null}]}'
      hours_per_week: '{anyOf: [{exclusiveMinimum: 0, maximum: 168, type: number}, {type: null}]}'
      input_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}]}'
      lengths: '{anyOf: [{anyOf: [{enum: [log, prompts, typed]}, {pattern: ^([lL][oO][gG]|[pP][rR][oO][mM][pP][tT][sS]|[tT][yY][pP][eE][dD])$, type: string}]}, {type: null}]}'
      log: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}]}'
      output_tokens: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: integer}], examples: [20k]}, {type: null}]}'
      peak: '{anyOf: [{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [2/s, 30/min, 10k/day]}, {type: null}]}, {type: null}]}'
      prompts: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}]}'
      rate: '{anyOf: [{anyOf: [{anyOf: [{pattern: \\d, type: string}, {const: 0}], examples: [2/s, 30/min, 10k/day]}, {type: null}]}, {type: null}]}'
      scale: '{anyOf: [{exclusiveMinimum: 0, maximum: 1000000.0, type: number}, {type: null}]}'
      time_unit: '{anyOf: [{enum: [s, ms, us, ns], type: string}, {type: null}]}'
    title: Workload
    type: object
$schema: https://json-schema.org/draft/2020-12/schema
additionalProperties: false
properties:
  allow_conversion_faults: '{anyOf: [{type: boolean}, {type: null}], description: Measures a GGUF even if it does not behave as its original does.}'
  availability: '{anyOf: [{$ref: #/$defs/Availability}, {type: null}], description: Spare machines, and what must hold after a failure.}'
  baseline: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A run folder that each new run is compared with.}'
  device: '{anyOf: [{anyOf: [{enum: [cpu, cuda, metal]}, {pattern: ^([cC][pP][uU]|[cC][uU][dD][aA]|[mM][eE][tT][aA][lL])$, type: string}]}, {type: null}], description: Where variants run, unless one has its own.}'
  gates: '{anyOf: [{items: {$ref: #/$defs/Gate}, type: array}, {type: null}], description: How much worse than the reference is acceptable. By default, 2% or 0.02 on each set.}'
  growth: '{anyOf: [{anyOf: [{maxItems: 2, minItems: 2, prefixItems: [{anyOf: [{pattern: \\d, type: string}, {exclusiveMaximum: 1, minimum: 0, type: number}], examples: [20%]}, {anyOf: [{pattern: \\d, type: string}, {exclusiveMaximum: 1, minimum: 0, type: number}], examples: [20%]}], type: array}, {anyOf: [{pattern: \\d, type: string}, {exclusiveMaximum: 1, minimum: 0, type: number}], examples: [20%]}]}, {type: null}], description: Of traffic in a year, or its low and high ends, for the five-year cost.}'
  keep: '{anyOf: [{exclusiveMinimum: 0, type: integer}, {type: null}], description: How many dated run folders stay, besides pinned ones. By default, all.}'
  llama_cpp_source: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A local copy of llama.cpp''s source, for its converter.}'
  machine: '{anyOf: [{$ref: #/$defs/Machine}, {type: null}], description: The machine that this run measures, and its price.}'
  max_utilization: '{anyOf: [{anyOf: [{pattern: \\d, type: string}, {minimum: 0, type: number}], examples: [70%]}, {type: null}], description: A replica is sized to run no hotter at the peak. By default, 0.7.}'
  model: '{anyOf: [{minLength: 1, type: [string, number]}, {type: null}], description: A Hub id, a local folder, a .gguf file, or repo/file.gguf.}'
  name: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}], description: Names the study''s folder under outputs/. By default, the file''s name.}'
  nodes: '{anyOf: [{items: {$ref: #/$defs/NodeKind}, type: array}, {type: null}], description: The kinds of node in a Ray cluster, each a priced machine, for ''evalkit run --ray''.}'
  offers: '{anyOf: [{items: {anyOf: [{type: string}, {$ref: #/$defs/Offer}]}, type: array}, {type: null}], description: Other ways to serve it: rented or owned machines, and hosted APIs.}'
  price_lists: '{anyOf: [{items: {minLength: 1, type: [string, number]}, type: array}, {type: null}], description: Files of offers, searched before the built-in catalog.}'
  reference: '{anyOf: [{maxLength: 100, minLength: 1, type: [string, number]}, {type: null}, {$ref: #/$defs/Variant}], description: What the others are compared with: a variant''s name, or any form that a variant takes.}'
  report: '{anyOf: [{$ref: #/$defs/ReportSettings}, {type: null}], description: ''texts: false'' leaves your prompts and the answers out, for sharing.}'
  routing: '{anyOf: [{anyOf: [{enum: [round_robin, random]}, {pattern: ^([rR][oO][uU][nN][dD][-_][rR][oO][bB][iI][nN]|[rR][aA][nN][dD][oO][mM])$, type: string}]}, {type: null}], description: How requests are spread over replicas.}'
  seed: '{anyOf: [{minimum: 0, type: integer}, {type: null}], description: Of the shuffle of each set, and of the timed requests.}'
  self_hosted_only: '{anyOf: [{type: boolean}, {type: null}], description: Rules out hosted APIs.}'
  sets: '{anyOf: [{items: {$ref: #/$defs/SetSpec}, type: array}, {type: null}], description: The data that quality is measured on. By default, a built-in text.}'
  slo: '{anyOf: [{$ref: #/$defs/Slo}, {type: null}], description: Latency targets, and the share of requests that may fail.}'
  speed: '{anyOf: [{$ref: #/$defs/Speed}, {type: null}], description: How speed is measured, and the engine''s settings.}'
  trust_remote_code: '{anyOf: [{type: boolean}, {type: null}], description: Lets a model or a metric from the Hub run its own code.}'
  variants: '{anyOf: [{items: {anyOf: [{anyOf: [{enum: [fp32, bf16, fp16, int8, nf4, f32, f16, q8_0, q6_k, q5_1, q5_0, q5_k_m, q5_k_s, q4_1, q4_0, q4_k_m, q4_k_s, iq4_nl, iq4_xs, q3_k_l, q3_k_m, q3_k_s, iq3_m, iq3_s, iq3_xs, iq3_xxs, q2_k, q2_k_s, iq2_m, iq2_s, iq2_xs, iq2_xxs, iq1_m, iq1_s, tq2_0, tq1_0, mxfp4_moe, q1_0, q2_0, q3_k, q4_k, q5_k, float32, float16, bfloat16]}, {pattern: ^([fF][pP][33][22]|[bB][fF][11][66]|[fF][pP][11][66]|[iI][nN][tT][88]|[nN][fF][44]|[fF][33][22]|[fF][11][66]|[qQ][88][-_][00]|[qQ][66][-_][kK]|[qQ][55][-_][11]|[qQ][55][-_][00]|[qQ][55][-_][kK][-_][mM]|[qQ][55][-_][kK][-_][sS]|[qQ][44][-_][11]|[qQ][44][-_][00]|[qQ][44][-_][kK][-_][mM]|[qQ][44][-_][kK][-_][sS]|[iI][qQ][44][-_][nN][lL]|[iI][qQ][44][-_][xX][sS]|[qQ][33][-_][kK][-_][lL]|[qQ][33][-_][kK][-_][mM]|[qQ][33][-_][kK][-_][sS]|[iI][qQ][33][-_][mM]|[iI][qQ][33][-_][sS]|[iI][qQ][33][-_][xX][sS]|[iI][qQ][33][-_][xX][xX][sS]|[qQ][22][-_][kK]|[qQ][22][-_][kK][-_][sS]|[iI][qQ][22][-_][mM]|[iI][qQ][22][-_][sS]|[iI][qQ][22][-_][xX][sS]|[iI][qQ][22][-_][xX][xX][sS]|[iI][qQ][11][-_][mM]|[iI][qQ][11][-_][sS]|[tT][qQ][22][-_][00]|[tT][qQ][11][-_][00]|[mM][xX][fF][pP][44][-_][mM][oO][eE]|[qQ][11][-_][00]|[qQ][22][-_][00]|[qQ][33][-_][kK]|[qQ][44][-_][kK]|[qQ][55][-_][kK]|[fF][lL][oO][aA][tT][33][22]|[fF][lL][oO][aA][tT][11][66]|[bB][fF][lL][oO][aA][tT][11][66])$, type: string}]}, {pattern: \\.[gG][gG][uU][fF]$, type: string}, {$ref: #/$defs/Variant}]}, type: array}, {type: null}, {type: string}], description: The precisions, models and endpoints to measure.}'
  workload: '{anyOf: [{$ref: #/$defs/Workload}, {type: null}], description: Your traffic: a rate, a request log or a bulk job.}'
title: evalkit study
type: object
