"""This package runs a transformers model on a batch: its attention masks, its images and its output layer.

Throughout, `model` may be wrapped by DDP, peft or torch.compile, and `inner` is the transformers model inside it.
weights/ loads a model, hybrids/ runs recurrent layers on packs, and check/ tries each fast path before training.
"""
