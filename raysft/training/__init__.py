"""Training a model on a store. This is the only package that uses Ray Train.

`driver/launch.py` checks a run and starts its workers, and each of them runs `loop.py`. `objectives/` has the losses,
`saving/` the checkpoints and the saved model, and `reporting/` the metrics.
"""
