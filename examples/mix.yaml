# A small mix with every step. Its data is model-written.
model: HuggingFaceTB/SmolLM2-135M-Instruct
sources:
  - path: examples/chats.jsonl
    name: desk
    take: 20
  - path: examples/forum.jsonl
    name: forum
    transform: examples/edits.py:tidy
    where: score >= 4 and meta.lang in ('en', 'de')
    system: You answer questions on a cycling forum.
    repeat: 3
dedup: near
decontaminate: [examples/questions.jsonl]
max_length: 256
out: out/mix
