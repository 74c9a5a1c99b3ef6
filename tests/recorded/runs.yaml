# Made-up runs. Each `study` is laid over that of `usual`, `measured` has the arguments of measurements.write,
# and `set` what `evalkit decide` is given. Catalog rows that have a date are avoided, since they grow stale.
usual:
  study:
    name: support bot
    model: owner/small
    reference: f16
    variants: [f16, q8_0, q5_k_m, q4_0]
    sets:
      - {name: text, kind: text, path: "builtin:python-docs", limit: 8}
      - {name: triage, kind: choice, path: /data/triage.csv}
    gates: [{set: text, metric: perplexity, within: 2%}]
    workload: {rate: 2/s, peak: 5/s}
    slo: {ttft_p95: 2s, latency_p95: 4s}
    machine: {name: vps, price: 20/month}
  measured:
    notes:
      quality: [{text: "triage: Items form 4 groups, by the column 'private'.", warning: false}]
      speed: [{text: q8_0 waited for a core 30% of the time., warning: true}]

each-offer:
  study:
    variants: [f16, q8_0]
    workload: {rate: 2/s, peak: 5/s, hours_per_week: 45}
    growth: [10%, 50%]
    availability: {spares: 1}
    offers:
      - {name: t4, variant: q8_0, catalog: aws/g4dn.xlarge}
      - {name: quote, variant: q8_0, price: 9/month, vcpus: 4, ram: 8GB, cpu_baseline: 40%}
      - {name: small, variant: f16, price: 3/month, vcpus: 1, ram: 256MB}
      - {name: bench, variant: q8_0, price: 30/month, llama_bench: bench.json, assume: [quality]}
      - {name: shared, variant: q8_0, price: 400/month, share: 25%, capacity: 40/s, assume: [quality, latency]}
      - {name: spot, variant: q8_0, price: 0.01/hour, spot: true, capacity: 20/s, assume: [quality, latency]}
      - {name: lambda, variant: q8_0, price: 0.2/hour, capacity: 10/s, scale_to_zero: {idle: 5min}, cold_start: 8s}
      - name: ours
        variant: q8_0
        gpu: RTX 4090
        owned: {purchase: 3500, watts: 400, energy_price: [0.1, 0.3], cooling: 40%, engineering: 200/month}
      - {name: api, input_price: 0.15/Mtok, output_price: 0.6/Mtok, source: a quote, date: "2020-01-31"}

offers-only:
  study:
    model: null
    reference: null
    variants: null
    sets: null
    gates: null
    machine: null
    slo: {}
    self_hosted_only: true
    availability: {after_failure: 100%}
    offers:
      - {name: box, price: 0.5/hour, capacity: 2/s}
      - {name: api, input_price: 0.15/Mtok, output_price: 0.6/Mtok}

endpoints:
  study:
    model: null
    reference: ours
    variants:
      - {name: ours, endpoint: "http://127.0.0.1:1/v1", model: f16}
      - {name: theirs, endpoint: "http://127.0.0.1:1/v1", model: q8_0}
      - {name: flaky, endpoint: "http://127.0.0.1:1/v1", model: q8_0}
    sets: [{name: text, kind: text, path: "builtin:python-docs"}]
    workload: {rate: 0.5/s, peak: 1.4/s}
    machine: {name: client}
    offers:
      - {name: box, variant: ours, price: 50/month}
      - {name: api, variant: theirs, input_price: 0.5/Mtok, output_price: 2/Mtok}
      - {name: cheap, variant: flaky, price: 5/month}
  measured: {failing: {flaky: 0.2}}

bulk-encoder:
  study:
    reference: fp32
    variants: [fp32, q8_0, q4_0]
    sets: [{name: text, kind: text, path: "builtin:python-docs"}]
    gates: [{set: text, metric: cosine_to_reference, at_least: 0.99}]
    workload: {bulk: {items: 2M, deadline: 8h, every: 1 week}, output_tokens: 0}
    slo: {}
    machine: {name: cpu, price: 0.09/hour, billing_step: 1h}
    offers: [{name: spot, variant: q8_0, catalog: aws/c7i.xlarge, spot: true, cold_start: 2min}]
  measured: {encoder: true}

log:
  study:
    variants: [f16, q8_0]
    sets: [{name: text, kind: text, path: "builtin:python-docs"}]
    machine: {name: vps, price: 0.2/hour, scale_to_zero: {idle: 1min}}
    slo: {latency_p95: 6s}
  set: ["workload={log: day.csv, scale: 3}"]

none-passes:
  study:
    variants: [f16, q8_0, q4_0]
    sets: [{name: text, kind: text, path: "builtin:python-docs"}]
    slo: {ttft_p95: 100ms, latency_p95: 300ms}

inconclusive:
  study:
    variants: [f16, q8_0]
    sets: [{name: hard, kind: choice, path: /data/hard.csv}]
    gates: [{set: hard, metric: accuracy, within: 0.02}]
    machine: {name: vps}
  set: [workload.output_tokens=2000]

lost-variants-and-no-texts:
  study:
    report: {texts: false}
    offers: [{name: api, input_price: 0.01/Mtok, output_price: 0.02/Mtok, assume: [quality, latency]}]
  measured:
    untimed: [q8_0]
    lost:
      q5_k_m: [failed, quality, "HTTP 400: the private prompt is too long."]
      q4_0: [skipped, quantize, "It needs about 9 GB, and 6 GB is usable."]
    notes:
      quality: [{text: "triage: Items form 4 groups, by the column 'private'.", warning: false}]

merged:
  study:
    variants: [f16, q8_0]
    sets: [{name: text, kind: text, path: "builtin:python-docs"}]
    availability: {recovery: 2s}
  beside: {machine: {name: big, price: 45/month}, pace: 0.3}
