"""The example loader for torchtitan gives the store's packs in the order of its plan."""

import json
import random
from pathlib import Path

from raysft.loading.plan import Plan
from tests.interop.stores import assert_is_served_as_trained, own_template, random_chats, run_with, taught, taught_by
from tests.support import write_jsonl


def test_the_example_keeps_the_order_through_epochs_and_a_resume_on_other_ranks(prepared, stores, tiny_model, tmp_path):
    for name, count in (("a", 50), ("b", 10)):
        write_jsonl(Path(f"{name}.jsonl"), random_chats(random.Random(name), count))
    store = prepared("a.jsonl:2", "b.jsonl:1", max_length=250, model=tiny_model, **own_template(tmp_path))
    arguments = [store.path, stores["trees"].path, tiny_model, "found.json"]
    run_with("torchtitan", "resume_torchtitan.py", *arguments, folder=tmp_path)
    report = json.loads(Path("found.json").read_text())
    plan = Plan(store, 12)
    assert plan.steps_per_epoch < len(report["steps"]) == 7 and plan.epoch_packs % 12
    for step, sequences in enumerate(report["steps"]):
        assert taught(sequences) == taught_by(
            sample for pack in plan.packs(step) for sample in store.pack(pack).samples()
        )
    remedies = ["per_train_step", "token trees", "hf_assets_path", "max_context_length", "of 250", "max_num_documents"]
    for remedy, refusal in zip(remedies, report["refusals"], strict=True):
        assert remedy in refusal
    assert_is_served_as_trained("assets", store)
