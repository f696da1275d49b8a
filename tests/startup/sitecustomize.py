"""Every Python that the tests start runs this. Most live for little more than their imports, which it speeds up."""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
