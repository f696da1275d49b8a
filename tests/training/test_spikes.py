"""The rule for spikes, and the lines that end a run."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from raysft.cli.main import main
from raysft.training.reporting.progress import describe_records, describe_spikes
from raysft.training.reporting.spikes import find_spikes
from tests.loading.stores import paper_store, random_samples, write_store

STORE = paper_store({"easy": [100], "hard": [100], "tiny": [5]})


def step_of(step, loss, *suspects, name="easy"):
    """Return the event of a step that has one source. Each suspect is a line, a loss and a number of tokens."""
    records = [
        {"source": "a.jsonl", "line": line, "loss": record_loss, "tokens": tokens, "name": name}
        for line, record_loss, tokens in suspects
    ]
    worst = [{"source": "a.jsonl", "line": 99, "loss": loss}]
    by_source = {name: loss}
    return {"step": step, "loss": loss, "sources": by_source, "worst": worst, "medians": by_source, "suspects": records}


def named(events):
    return {spike.step: [record["line"] for record in spike.records] for spike in find_spikes(events, STORE)}


@pytest.mark.parametrize("steps", [1, 2, 10, 30, 500])
@pytest.mark.parametrize("half_life", [3, 30])
def test_a_falling_loss_has_no_spike(steps, half_life):
    random = np.random.default_rng(steps)
    events = []
    for step in range(steps):
        loss = 5 * 0.5 ** (step / half_life) * random.uniform(0.9, 1.1)
        events.append(step_of(step, loss, (step, 1.05 * loss + 0.3, 200)))
    assert describe_spikes(find_spikes(events, STORE), "store") == ["No step spiked."]


@pytest.mark.parametrize("step", [0, 4, 9])
def test_outliers_are_named_though_their_step_s_loss_is_usual_and_short_records_are_not(step):
    events = [step_of(number, 1.5) for number in range(10)]
    events[step] = step_of(step, 1.5, (1, 9.0, 3), (2, 6.0, 40), (3, 10.0, 12), (4, 3.0, 900))
    assert named(events) == {step: [3, 2]}


def test_a_record_that_fills_the_first_step_is_named():
    assert named([step_of(0, 9.0, (1, 9.0, 400)), step_of(1, 1.5), step_of(2, 1.4)]) == {0: [1]}


@pytest.mark.parametrize(("name", "spiking_steps"), [("hard", []), ("tiny", [9, 19, 29])])
def test_a_hard_source_is_no_spike_unless_it_is_too_small_to_judge(name, spiking_steps):
    events = [step_of(step, 0.5) for step in range(30)]
    for step in (9, 19, 29):
        events[step] = step_of(step, 4.0, (step, 4.5, 300), name=name)
    assert list(named(events)) == spiking_steps


def test_a_step_whose_loss_jumps_is_named_with_its_worst_records():
    events = [step_of(step, 1.0) for step in range(20)]
    events[8] = step_of(8, 2.0)
    events[11] = step_of(11, 1.9)
    assert named(events) == {8: [99], 11: [99]}
    assert describe_spikes(find_spikes(events, STORE), "store")[1] == "step 8: loss 2.0000, up from 1.0000"
    of_a_release = [{"step": event["step"], "loss": event["loss"]} for event in events[:10]]
    assert named([*of_a_release, *events[12:], step_of(20, 3.0)]) == {8: [], 20: [99]}


@pytest.mark.parametrize(("usual", "high", "outlying"), [(0.5, 2.1, 3.0), (25.0, 60.0, 120.0)], ids=["dpo", "ipo"])
def test_a_group_s_loss_is_judged_on_its_own_scale(usual, high, outlying):
    events = [step_of(0, usual), step_of(1, usual, (1, high, 0), (2, outlying, 0))]
    assert named(events) == {1: [2]}


def test_a_record_is_named_once_and_only_the_ten_highest_steps_are_printed():
    events = [step_of(step, 1.0, (step % 50, 5 + step / 100, 100)) for step in range(200)]
    lines = describe_spikes(find_spikes(events, STORE), "store")
    assert lines[0] == "50 steps spiked. These are the 10 highest:"
    assert lines[1::2] == [f"step {step}: loss 1.0000, with 1 outlier" for step in range(190, 200)]


def pasted(line):
    """Return the arguments that a shell gives to the command in a line."""
    arguments = line.partition("  raysft ")[2]
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {arguments}"], capture_output=True, check=True).stdout
    return printed.decode().split("\0")[:-1]


@pytest.mark.parametrize("file", ["Ann's $(data) *.jsonl", "-数据.jsonl", "a\x1b[31m\n'\\!\t\u202e1.jsonl"])
def test_any_file_name_is_printable_and_survives_a_shell(file):
    [line] = describe_records([{"source": file, "line": 3, "loss": 1.0}], "my store")
    assert line.isprintable() and pasted(line) == ["inspect", "my store", "--line", f"{file}:3"]


def test_a_resumed_run_ends_with_a_command_for_each_record_of_noise(tmp_path, shallow_model, train, capsys):
    samples = random_samples(400, source="my chats.jsonl")
    random = np.random.default_rng(0)
    for line in (50, 200, 350):
        noise = random.integers(50, 300, 40).astype(np.int32)
        samples[line - 1] = replace(samples[line - 1], ids=noise, targets=[(1, 40, 1.0)])
    options = {"learning_rate": 0.02, "global_batch": 8, "micro_batch": 8, "checkpoint_every": 100}
    clean = write_store(tmp_path / "clean", {"a": random_samples(400, 1)}, model=shallow_model)
    model = train(clean, tmp_path / "first", steps=20, **options)
    assert capsys.readouterr().err.endswith("\nNo step spiked.\n")

    store = write_store(tmp_path / "the store", {"a": samples}, model=shallow_model)
    (tmp_path / "the store/rejects.jsonl").touch()
    for steps in (17, 18):
        train(store, tmp_path / "run", model=model, steps=steps, **options | {"learning_rate": 1e-3})
    ending = capsys.readouterr().err.rpartition(" spiked:\n")[2]
    shown = []
    for line in re.findall(r"  loss .*", ending):
        main([*pasted(line), "--brief"])
        shown += re.findall(r"my chats\.jsonl:(\d+)", capsys.readouterr().out)
    assert sorted(map(int, set(shown))) == [50, 200, 350]
