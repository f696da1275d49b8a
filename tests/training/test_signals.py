"""The driver's answer to signals. SIGTERM during a step is in test_ray_train.py."""

import signal
import sys

import pytest

from raysft.training.driver.attempt import _interruptible
from raysft.training.driver.following import Progress


@pytest.mark.parametrize("started", [False, True])
def test_sigterm_ends_the_wait_at_once_only_while_there_is_nothing_to_save(started):
    progress, before, waited_on = Progress(started=started), signal.getsignal(signal.SIGTERM), False
    with _interruptible(progress):
        signal.raise_signal(signal.SIGTERM)
        waited_on = True
    assert progress.terminated and waited_on == started and signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("status", [0, 1])
def test_ray_train_s_exit_after_ctrl_c_is_an_interruption(status):
    with pytest.raises(KeyboardInterrupt), _interruptible(Progress()):
        sys.exit(status)
