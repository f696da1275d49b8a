"""The memory that a large loss adds, and how exact it is, with chunks of their real size."""

import ctypes
import json
import resource
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import raysft
from raysft.modeling.head import plain_loss
from raysft.packing.packs import flat_pack
from raysft.types import Sample
from tests.forking import run_forked
from tests.loading.stores import gradient, tiny

TRIM_THRESHOLD = -1
MMAP_MAX = -4


def measure():
    # glibc would hand each chunk back to the kernel, and most of the time would go to page faults.
    for option, value in ((MMAP_MAX, 0), (TRIM_THRESHOLD, -1)):
        ctypes.CDLL(None).mallopt(option, value)
    model = tiny("llama", vocabulary=150_000, hidden_size=16)
    random = np.random.default_rng(0)
    pack = flat_pack([Sample(random.integers(150_000, size=201).astype(np.int32), [(1, 201, 1.0)])])
    batch = raysft.Collator(0)([pack] * 20)
    ctypes.CDLL(None).malloc_trim(0)  # or the loss could hide in what earlier tests have freed
    Path("/proc/self/clear_refs").write_text("5")  # the peak starts again from here
    before = psutil.Process().memory_info().rss
    value, actual = gradient(model, [raysft.loss(model, batch)])
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    plain, expected = gradient(model, [plain_loss(model, raysft.Collator(0)([pack])) / 200])
    print(json.dumps([added, value / plain, float((actual - expected).norm() / expected.norm())]))


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of resident memory")
def test_the_loss_of_4000_targets_over_150000_tokens_adds_under_a_gigabyte():
    added, ratio, error = json.loads(run_forked(measure))
    assert added < 1e9 and ratio == pytest.approx(1, abs=1e-5) and error < 1e-5
