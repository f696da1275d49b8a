"""Finding a model's tokenizer, and turning text into tokens."""
