"""What each worker of a local Ray imports as it starts. Left to its first task, they would import one after another."""

import gc

gc.disable()  # collecting among the objects that it makes would take a quarter of the time
try:
    import ray.data  # noqa: F401
finally:
    gc.freeze()
    gc.enable()
