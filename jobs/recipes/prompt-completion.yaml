# Prompts and completions, as ML.NET's CausalLMDataset takes them. Only the completion is trained.
sources:
  - data/exchanges.jsonl  # strings or messages, through the chat template
  - path: data/raw.jsonl  # strings as they are, with one EOS
    format: completion
  - data/ids.jsonl  # lists of token ids

model: HuggingFaceTB/SmolLM2-135M-Instruct
out: stores/prompt-completion
train:
  out: runs/prompt-completion
