# Open-Llama's instruction shards, token for token. Without the preset they are ordinary chats.
sources: [data/instruction_data/part-*.jsonl.zst]
preset: open-llama
concat_docs: true

model: openai-community/gpt2
out: stores/open-llama
train:
  out: runs/open-llama
