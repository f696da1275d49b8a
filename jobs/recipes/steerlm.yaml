# NeMo SteerLM. A source holds OpenAssistant trees, or the records that `raysft convert steerlm` writes.
sources: [examples/trees.jsonl]
chat_template: steerlm
steerlm:
  type: VALUE_TO_TEXT  # TEXT_TO_VALUE trains the attribute predictor
  mask_role: User
add_tokens: [<extra_id_0>, <extra_id_1>, <extra_id_2>]

model: HuggingFaceTB/SmolLM2-135M-Instruct
out: stores/steerlm
train:
  out: runs/steerlm
