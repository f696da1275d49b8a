"""This package finds a model's tokenizer, and turns drafts into token ids.

`finding` and `model_files` run on the driver, and give the workers plain data. `huggingface` and `mistral` are the two
tokenizers, and `engine` is the fast path of the first.
"""
