"""This package turns a store's packs into batches of tensors.

`plan` says which packs each step has, `fetches` reads them, `dealing` gives them to the ranks, and `collate` makes the
tensors. Nothing here imports Ray, and the first three need no torch.
"""
