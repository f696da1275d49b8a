"""The rule for spikes, and the lines that end a run."""

import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from raysft.cli.main import main
from raysft.errors import RaysftError
from raysft.inspecting.steps import logged_step
from raysft.loading.loss_index import Origins, SampleLosses
from raysft.loading.plan import Plan
from raysft.store.manifest import write_manifest
from raysft.store.reader import Store, open_store
from raysft.training.reporting.spike_text import describe_records, describe_spikes
from raysft.training.reporting.spikes import find_spikes
from raysft.training.reporting.step_losses import StepLosses
from tests import support
from tests.loading.stores import paper_store, random_samples, write_store

STORE = paper_store({"easy": [3000], "hard": [200], "small": [150], "tiny": [5]})
FIRST_PACKS = {"easy": 0, "hard": 3000, "small": 3200, "tiny": 3350}


def step_of(step, loss, *suspects, name="easy"):
    """Return the event of a step that has one source. Each suspect is a line, a loss and a number of tokens."""
    records = [
        {"source": "a.jsonl", "line": line, "loss": record_loss, "tokens": tokens, "name": name}
        for line, record_loss, tokens in suspects
    ]
    worst = [{"source": "a.jsonl", "line": 99, "loss": loss}]
    by_source = {name: loss}
    return {"step": step, "loss": loss, "sources": by_source, "worst": worst, "medians": by_source, "suspects": records}


def described_step(step, **losses_by_source):
    """Return the event that a worker makes of records with these losses. Lines count from 1000 times the step."""
    losses = np.concatenate(list(losses_by_source.values()))
    pack_ids = np.repeat([FIRST_PACKS[name] for name in losses_by_source], list(map(len, losses_by_source.values())))
    origins = Origins(["a.jsonl"], np.zeros_like(pack_ids), 1000 * step + np.arange(len(losses)), pack_ids)
    tokens = np.full(len(losses), 100.0)
    samples = SampleLosses(origins, (losses * tokens)[None], tokens[None], tokens)
    keys = StepLosses(Plan(STORE, 8)).describe([samples], np.unique(pack_ids))
    return {"step": step, "loss": losses.mean(), **keys}


def named(events, store=STORE):
    return {spike.step: [record["line"] for record in spike.records] for spike in find_spikes(events, store)}


def ending_of(events):
    return describe_spikes(find_spikes(events, STORE), STORE, "run")


def saved_at(folder, **recipe):
    manifest = replace(STORE.manifest, recipe=STORE.manifest.recipe | recipe)
    write_manifest(str(folder), manifest)
    return Store(str(folder), manifest)


@pytest.mark.parametrize("steps", [1, 2, 10, 30, 500])
@pytest.mark.parametrize("half_life", [3, 30])
def test_a_falling_loss_has_no_spike(steps, half_life):
    random = np.random.default_rng(steps)
    events = []
    for step in range(steps):
        loss = 5 * 0.5 ** (step / half_life) * random.uniform(0.9, 1.1)
        events.append(step_of(step, loss, (step, 1.05 * loss + 0.3, 200)))
    assert ending_of(events) == ["No step spiked."]


@pytest.mark.parametrize("step", [0, 4, 9])
def test_outliers_are_named_though_their_step_s_loss_is_usual_and_short_records_are_not(step):
    events = [step_of(number, 1.5) for number in range(10)]
    events[step] = step_of(step, 1.5, (1, 9.0, 3), (2, 6.0, 40), (3, 10.0, 12), (4, 3.0, 900))
    assert named(events) == {step: [3, 2]}


def test_a_record_that_fills_the_first_step_is_named():
    assert named([step_of(0, 9.0, (1, 9.0, 400)), step_of(1, 1.5), step_of(2, 1.4)]) == {0: [1]}


@pytest.mark.parametrize(("name", "spiking_steps"), [("hard", []), ("small", [9, 19, 29]), ("tiny", [9, 19, 29])])
def test_a_hard_source_is_no_spike_unless_it_is_too_small_to_judge(name, spiking_steps):
    events = [step_of(step, 0.5) for step in range(30)]
    for step in (9, 19, 29):
        events[step] = step_of(step, 4.0, (step, 4.5, 300), name=name)
    assert list(named(events)) == spiking_steps


@pytest.mark.parametrize(("name", "count"), [("hard", 1), ("hard", 6), ("tiny", 1), ("tiny", 5)])
def test_noise_that_is_the_median_of_its_source_in_a_step_is_named(name, count):
    ordinary = np.linspace(2.1, 2.7, 200)
    events = [described_step(step, easy=ordinary, hard=ordinary[:5]) for step in range(10)]
    events[5] = described_step(5, **{name: [11.0] * count}, easy=ordinary)
    assert named(events) == {5: list(range(5000, 5000 + count))}


@pytest.mark.parametrize(("noisy_step", "other_step"), [(3, 7), (7, 3)])
def test_noise_that_is_all_of_its_source_in_one_of_two_steps_is_named(noisy_step, other_step):
    events = [described_step(step, easy=[2.0] * 50) for step in range(10)]
    events[noisy_step] = described_step(noisy_step, hard=[11.0], easy=[2.0] * 50)
    events[other_step] = described_step(other_step, hard=[3.0] * 9, easy=[2.0] * 50)
    assert named(events) == {noisy_step: [1000 * noisy_step]}


def test_a_hard_source_does_not_crowd_out_an_outlier_with_a_lower_loss():
    hard = np.linspace(6.0, 6.5, 40)
    events = [described_step(step, easy=[1.0] * 60, hard=hard) for step in range(10)]
    events[5] = described_step(5, easy=[5.0] + [1.0] * 60, hard=hard)
    assert named(events) == {5: [5000]}


def test_small_sources_do_not_set_the_usual_loss():
    events = [described_step(step, small=[9.0], tiny=[8.0], easy=[2.0] * 50) for step in range(3)]
    assert named(events) == {0: [0, 1], 1: [1000, 1001], 2: [2000, 2001]}


def test_a_small_source_may_be_somewhat_harder():
    assert named([described_step(step, small=[4.5], easy=[2.0] * 50) for step in range(3)]) == {}


def test_a_source_is_not_small_among_its_equals():
    store = paper_store({name: [30] for name in ("easy", "hard", *"abcdefghijklmnopqrst")})
    assert named([described_step(step, hard=[7.0], easy=[2.0] * 50) for step in range(3)], store) == {}


@pytest.mark.parametrize(("every", "spiking_steps"), [(30, [29, 59, 89]), (7, []), (2, [])])
def test_the_steps_of_a_large_hard_source_spike_only_if_it_is_rare(every, spiking_steps):
    events = [described_step(step, easy=[2.3] * 6) for step in range(100)]
    for step in range(every - 1, 100, every):
        events[step] = described_step(step, hard=[11.0] * 6, easy=[2.3] * 6)
    assert named(events) == {step: list(range(1000 * step, 1000 * step + 5)) for step in spiking_steps}


@pytest.mark.parametrize(("count", "words"), [(9, "9 outliers"), (25, "10 or more outliers")])
def test_a_count_of_outliers_says_when_it_may_be_short(count, words):
    events = [described_step(step, easy=[1.0] * 500 + [8.0] * count * (step == 2)) for step in range(4)]
    _, heading, *records = ending_of(events)
    assert heading.endswith(f", with {words}") and len(records) == min(count, 10)


def test_the_end_says_what_a_line_means_where_documents_are_joined(tmp_path):
    spikes = find_spikes([step_of(0, 1.0), step_of(1, 1.0, (7, 9.0, 100))], STORE)
    for joins in (False, True):
        lines = describe_spikes(spikes, saved_at(tmp_path, concat_docs=joins), "run")
        assert ("first in its sample" in lines[-1]) == joins


def test_a_step_whose_loss_jumps_is_named_with_its_worst_records():
    events = [step_of(step, 1.0) for step in range(20)]
    events[8] = step_of(8, 2.0)
    events[11] = step_of(11, 1.9)
    assert named(events) == {8: [99], 11: [99]}
    assert ending_of(events)[1] == "step 8: loss 2.0000, up from 1.0000"
    of_a_release = [{"step": event["step"], "loss": event["loss"]} for event in events[:10]]
    assert named([*of_a_release, *events[12:], step_of(20, 3.0)]) == {8: [], 20: [99]}


@pytest.mark.parametrize(("usual", "high", "outlying"), [(0.5, 2.1, 3.0), (25.0, 60.0, 120.0)], ids=["dpo", "ipo"])
def test_a_group_s_loss_is_judged_on_its_own_scale(usual, high, outlying):
    events = [step_of(0, usual), step_of(1, usual, (1, high, 0), (2, outlying, 0))]
    assert named(events) == {1: [2]}


def test_a_record_is_named_once_and_only_the_ten_highest_steps_are_printed():
    events = [step_of(step, 1.0, (step % 50, 5 + step / 100, 100)) for step in range(200)]
    lines = ending_of(events)
    assert lines[0] == "50 steps spiked. These are the 10 highest:"
    assert lines[1::2] == [f"step {step}: loss 1.0000, with 1 outlier" for step in range(190, 200)]


def pasted(line):
    """Return the arguments that a shell gives to the command in a line."""
    arguments = line.partition("  raysft ")[2]
    printed = subprocess.run(["bash", "-c", f"printf '%s\\0' {arguments}"], capture_output=True, check=True).stdout
    return printed.decode().split("\0")[:-1]


@pytest.mark.parametrize("file", ["Ann's $(data) *.jsonl", "-数据.jsonl", "a\x1b[31m\n'\\!\t\u202e1.jsonl"])
def test_any_file_name_is_printable_and_survives_a_shell(file, tmp_path):
    store = saved_at(tmp_path / "my store")
    [line] = describe_records([{"source": file, "line": 3, "loss": 1.0}], store)
    assert line.isprintable() and pasted(line) == ["inspect", store.path, "--line", f"{file}:3"]


def test_a_command_shows_no_other_file_whose_path_ends_alike(tmp_path, shallow_model, capsys):
    sources = {file: random_samples(3, source=file) for file in ("c.jsonl", "old/c.jsonl", "old/d.jsonl")}
    store = write_store(tmp_path, sources, model=shallow_model)
    (tmp_path / "rejects.jsonl").touch()
    for file, shown in (("c.jsonl", "c.jsonl"), ("old/c.jsonl", "old/c.jsonl"), ("d.jsonl", "old/d.jsonl")):
        [line] = describe_records([{"source": file, "line": 2, "loss": 1.0}], store)
        main([*pasted(line), "--brief"])
        assert re.findall(r"([a-z/]+\.jsonl):2", capsys.readouterr().out) == [shown]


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

    train(store, tmp_path / "run", model=model, steps=18, **options | {"learning_rate": 1e-3})
    again = capsys.readouterr().err
    assert "This run has finished" in again and again.endswith(ending)


def plant_spike(run, step, *, as_a_release=False):
    """Raise a step's loss in a run's log. A release wrote none of the keys about sources, records or the store."""
    events = support.read_jsonl(run / "metrics.jsonl")
    for event in (event for event in events if "step" in event):
        if event["step"] == step:
            event |= {"loss": 50.0, "sources": {"a": 50.0}}
        if as_a_release:
            for key in ("sources", "worst", "medians", "suspects", "fingerprint"):
                del event[key]
    support.write_jsonl(run / "metrics.jsonl", events)


@pytest.mark.parametrize("as_a_release", [False, True])
def test_a_step_gets_a_command_only_while_its_store_is_unchanged(tmp_path, shallow_model, train, capsys, as_a_release):
    samples = random_samples(60)
    store = write_store(tmp_path / "store", {"a": samples}, model=shallow_model)
    (tmp_path / "store/rejects.jsonl").touch()
    run = tmp_path / "my run"

    def train_to(steps, **options):
        train(store.path, run, steps=steps, checkpoint_every=100, **options)
        return capsys.readouterr().err.rpartition(" spiked:\n")[2].splitlines()

    train_to(7)
    plant_spike(run, 6, as_a_release=as_a_release)
    for steps in (7, 8):
        heading, *commands = train_to(steps)
        assert heading.startswith("step 6: loss 50.0000, up from")
        main([*pasted(commands[0]), "--brief"])
        assert "chats.jsonl:" in capsys.readouterr().out

    write_store(tmp_path / "store", {"a": samples[1:]}, model=shallow_model)
    for steps in (9, 10):
        heading, *records = train_to(steps, allow_changes=True)
        assert heading.startswith("step 6:") and len(records) == (0 if as_a_release else len(commands))
        assert all(re.fullmatch(r"  loss .{7}  chats.jsonl:\d+, as it was before .*", line) for line in records)
    with pytest.raises(RaysftError, match="another store"):
        logged_step(open_store(store.path), 6, str(run))
    assert logged_step(store, 6, str(run)).ranks and logged_step(open_store(store.path), 9, str(run)).ranks


def test_a_run_on_its_own_shards_prints_no_command_for_the_store_that_replaced_them(tmp_path):
    store = saved_at(tmp_path)
    spikes = find_spikes([step_of(0, 1.0), step_of(1, 1.0, (7, 9.0, 100))], store)
    write_manifest(store.path, replace(store.manifest, fingerprint="prepared anew"))
    line = "  loss  9.0000  a.jsonl:7, as it was before the store changed"
    assert describe_spikes(spikes, store, "run")[2:] == describe_records(spikes[0].records, store) == [line]


def test_an_outlier_in_an_earlier_store_does_not_hide_one_on_the_same_line():
    events = [step_of(step, 1.0) for step in range(6)]
    events[1] = step_of(1, 1.0, (7, 9.0, 100)) | {"fingerprint": "earlier"}
    events[4] = step_of(4, 1.0, (7, 8.0, 100))
    assert named(events) == {1: [7], 4: [7]}
