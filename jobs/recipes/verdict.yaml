# Process-reward records: `text`, `reward`, `I-sample` and `I-all`. Only the verdict is trained.
sources: [data/steps.jsonl]
preset: verdict-zh
# Or your own texts:
# verdict:
#   accept: "Correct<|im_end|>"
#   reject: "Wrong<|im_end|>"
#   rewrites: [["Score this step", "Judge this step"]]
layout: tree  # the steps of one trace share their prefix

model: HuggingFaceTB/SmolLM2-135M-Instruct
out: stores/verdict
train:
  out: runs/verdict
