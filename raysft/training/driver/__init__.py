"""The driver of a run, which places, starts and follows the workers.

`launch.py` checks the run and joins Ray. `restarts.py` then calls `attempt.py` until the model is saved. Each attempt
starts the workers through `ray_train.py`, and each of those runs `work.py`.
"""
