import os
import re
import subprocess
import sys

import pytest

from benchmarks.children import run_child
from benchmarks.gpu.__main__ import attempt
from benchmarks.gpu.inputs import Setup
from tests.cluster.servers import family, living
from tests.support import ROOT


@pytest.mark.ray
def test_the_gpu_benchmark_runs_offline_on_a_cpu_with_a_tiny_model(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--parts", "main", "tests", "trl", "trees", "rankings"]
    empty = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "HF_HOME": str(tmp_path)}
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=empty, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"--workers=2.* starting \d+ s, loading \d+ s.*\n.*within 0\.00% of the plain", done.stdout)
    assert re.search(r"GPU tests: \d+ skipped", done.stdout)
    ours, theirs, ratio = re.search(
        r"([\d,]+) tokens/s.*\n.*: ([\d,]+) tokens/s\n.* ([\d.]+) times TRL", done.stdout
    ).groups()
    assert abs(int(ours.replace(",", "")) / int(theirs.replace(",", "")) - float(ratio)) < 0.02
    assert float(re.search(r"([\d.]+) times fewer tokens as trees", done.stdout)[1]) > 1.1
    ours, theirs, ratio = map(
        float, re.search(r"([\d.]+) s for .*\n.*: ([\d.]+) s, .*\n.* DPO: ([\d.]+)", done.stdout).groups()
    )
    assert theirs / ours == pytest.approx(ratio, rel=0.1)


SETUP = Setup(ROOT, False, True, None, None, None)
HANGING = """
import subprocess, sys
print("so far, so good")
subprocess.run([sys.executable, "-c", "import time\\ndef stuck_in_a_worker(): time.sleep(600)\\nstuck_in_a_worker()"])
"""


def test_a_part_that_fails_is_reported_and_raises_nothing(capsys):
    assert attempt("broken", lambda setup: 1 / 0, SETUP) is False
    assert "`broken` failed with ZeroDivisionError" in capsys.readouterr().out
    assert not attempt("crashing", lambda setup: run_child(["-c", "import os; print('last words'); os.abort()"]), SETUP)
    assert re.search(r"output:\nlast words\s+Stacks of process \d+:\nFatal Python error", capsys.readouterr().out)


def test_a_part_that_runs_out_of_time_shows_its_output_and_the_stacks_of_every_process(capsys, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.__main__._PART_SECONDS", 4)
    assert not attempt("slow", lambda setup: run_child(["-c", HANGING], setup.deadline), SETUP)
    shown = capsys.readouterr().out.partition("ran out of time")[2]
    assert "so far, so good" in shown and "in stuck_in_a_worker" in shown
    assert not any(living(family(int(pid))) for pid in re.findall(r"process (\d+)", shown))
