# What would a 70B chat model cost on GPUs that you have not rented yet? Run it with: evalkit estimate gpu-70b
model: llama-70b/  # only a config.json, with the dimensions of Llama 3.1 70B
workload: {rate: 4/s, peak: 10/s, input_tokens: 1200, output_tokens: 250}
slo: {ttft_p95: 3s, tpot_p95: 80ms}

# The prices that are typed here are examples. Put in your own quotes.
offers:
  - {name: h100x4, gpu: H100 SXM, gpus: 4, gpus_per_replica: 4, engine: vllm, precision: fp8, price: 10.76/hour}
  - {name: h100x8, catalog: aws/p5.48xlarge}  # vLLM at bf16, over as many GPUs as is cheapest
  - {name: h200x2, gpu: H200, gpus: 2, precision: fp8, price: 7.98/hour}
  - {name: b200, gpu: B200, precision: fp4, price: 5.99/hour}
  - {name: a100x8, catalog: aws/p4d.24xlarge, precision: int4}
  - {name: l40sx4, gpu: L40S, gpus: 4, precision: fp8, price: 10.49/hour}
  - {name: l40sx2, gpu: L40S, gpus: 2, precision: q4_k_m, price: 1.72/hour}  # llama.cpp
  - {name: cpu, vcpus: 96, ram: 192GB, memory_bandwidth: 300GB/s, precision: q4_k_m, price: 4.28/hour}
  - {name: hosted, input_price: 0.88/Mtok, output_price: 0.88/Mtok}
