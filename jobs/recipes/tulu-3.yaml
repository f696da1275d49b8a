# A mix in the style of Tülu 3 (Lambert et al., 2024): public data sets, each capped, with near-duplicates and benchmark
# questions removed. Each data set has its own licence.
model: Qwen/Qwen2.5-7B
chat_template: Qwen/Qwen2.5-7B-Instruct

sources:
  - path: HuggingFaceH4/no_robots
    name: no-robots
    repeat: 2
  - path: allenai/WildChat-1M
    name: wildchat
    transform: examples/edits.py:drop_other_identities
    where: model.startswith('gpt-4') and not toxic
    take: 100000
  - path: allenai/tulu-3-sft-personas-math
    name: persona-math
    revision: main
    system: Reason step by step, and end with the answer.
  - path: allenai/tulu-3-sft-personas-instruction-following
    name: persona-instructions
    train_on: last
  - path: HuggingFaceTB/smoltalk
    name: rewriting
    config: smol-rewrite
    split: train
    take: 0.25

dedup: near
near_duplicates: {threshold: 0.8, by: record}
decontaminate:
  - {path: openai/gsm8k, config: main, split: test, key: question}
  - {path: cais/mmlu, config: all, split: test, key: question}
  - {path: openai/openai_humaneval, split: test, key: prompt}
  - {path: google/IFEval, split: train, key: prompt}

eval_fraction: 0.002
max_length: 4096
out: stores/tulu-3
train:
  out: runs/tulu-3
  epochs: 2
  global_batch: 128
  learning_rate: 5.0e-6
  decay: linear
  strategy: fsdp
