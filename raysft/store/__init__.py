"""A store is the prepared data on disk: Parquet shards of packs, a manifest, the tokenizer and the rejects."""
