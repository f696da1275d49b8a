"""The prepared data on disk: Parquet shards, the manifest and the rejects."""
