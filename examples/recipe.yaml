# What `make demo` runs: a few steps on a small, model-written help desk data set.
model: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  - examples/chats.jsonl
  - examples/trees.jsonl
eval_fraction: 0.15
max_length: 256
out: out/demo/store

train:
  out: out/demo/run
  steps: 8
  global_batch: 2
  learning_rate: 1.0e-4
  log_every: 1
