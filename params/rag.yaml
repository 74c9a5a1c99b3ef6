# One bill for a feature that answers from documents: index them weekly, and for each question embed it, rerank ten
# passages and write an answer. It needs the extra `onnx`.
services:
  index:
    model: sentence-transformers/all-MiniLM-L6-v2
    variants: [onnx-int8]
    sets: [{name: passages, kind: text, path: "builtin:python-docs", limit: 100}]
    gates: [{set: passages, metric: cosine_to_reference, at_least: 0.98}]
    workload: {bulk: {items: 500k, deadline: 8h, every: 1 week}, input_tokens: 200}
  query:
    model: sentence-transformers/all-MiniLM-L6-v2
    variants: [onnx-int8]
    sets: [{name: passages, kind: text, path: "builtin:python-docs", limit: 100}]
    gates: [{set: passages, metric: cosine_to_reference, at_least: 0.98}]
    workload: {input_tokens: 16}
  rerank:
    model: cross-encoder/ms-marco-MiniLM-L6-v2
    reference: onnx-fp32
    variants: [onnx-int8]
    sets: [{name: searches, kind: rerank, path: "builtin:python-docs-search", top: 10}]
    gates: [{set: searches, metric: ndcg_at_10, within: 0.03}]
  answer:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    reference: f16
    variants: [q8_0]
    sets: [{name: docs, kind: text, path: "builtin:python-docs", limit: 8}]
    workload: {input_tokens: 300, output_tokens: 40}

chain: [query, rerank, answer]
workload: {rate: 0.5/s, peak: 1.5/s}
slo: {latency_p95: 5s}

# Every service takes these, unless it has its own.
speed: {budget: 12s, sweeps: false}
machine: {name: cpu, price: 0.09/hour}  # an example: put in what yours costs
