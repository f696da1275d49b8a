# mistral-finetune's `data:` block, as it stands. Weights are shares of the packs drawn.
data:
  data: ""  # plain text, such as "books.jsonl:1,web/:0.5"
  instruct_data: "examples/chats.jsonl:3,examples/trees.jsonl:1"
  eval_instruct_data: ""
  instruct:
    shuffle: true
    dynamic_chunk_fn_call: true

# For a Mistral model, name its folder or Hub name: mistral-common then renders and tokenizes.
model: HuggingFaceTB/SmolLM2-135M-Instruct
out: stores/mistral-finetune
max_length: 4096
train:
  out: runs/mistral-finetune
