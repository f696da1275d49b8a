import json
import shutil

import pytest
from click.testing import CliRunner

from raysft.cli.verify import command
from raysft.errors import RaysftError
from raysft.formats.load_recipe import load_recipe
from raysft.preparing.prepare import prepare_store
from tests.support import chat, run_cli, write_jsonl


def prepare(source, model, store):
    recipe = load_recipe(sources=[str(source)], model=model, out=str(store), max_length=128, eval_fraction=0.3)
    prepare_store(recipe, prefer_here=True)


@pytest.fixture(scope="module")
def sound(tiny_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    records = [chat(f"question {at}", f"reply {at}") for at in range(60)] + [chat("no reply")]
    source = write_jsonl(folder / "chats.jsonl", records)
    prepare(source, tiny_tokenizer, folder / "store")
    return folder / "store"


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def miscount(path):
    manifest = json.loads(path.read_text())
    manifest["shards"][0]["trained_tokens"] += 1
    path.write_text(json.dumps(manifest))


def test_a_sound_store_passes(sound):
    result = run_cli("verify", sound)
    assert result.returncode == 0, result.stderr
    assert "is sound: 2 shards" in result.stdout


@pytest.mark.parametrize(
    ("pattern", "damage", "fault"),
    [
        ("train/*", flip_a_bit, "has checksum"),
        ("eval/*", lambda path: path.write_bytes(path.read_bytes()[:-1]), "bytes, and the manifest says"),
        ("train/*", lambda path: path.unlink(), "is missing"),
        ("tokenizer-*/tokenizer.json", flip_a_bit, "has checksum"),
        ("rejects.jsonl", lambda path: path.write_text(""), "has 0 lines for 1 skipped"),
        ("rejects.jsonl", lambda path: path.unlink(), "is missing"),
        ("manifest.json", miscount, "has trained_tokens ="),
    ],
)
def test_damage_is_named_and_the_remedy_mends_it(sound, tiny_tokenizer, tmp_path, pattern, damage, fault):
    store = shutil.copytree(sound, tmp_path / "store")
    (path,) = store.glob(pattern)
    damage(path)
    result = CliRunner().invoke(command, [str(store)])
    assert isinstance(result.exception, RaysftError)
    assert fault in result.stdout
    assert path.name in result.stdout

    path.unlink(missing_ok=True)
    prepare(sound.parent / "chats.jsonl", tiny_tokenizer, store)
    assert CliRunner().invoke(command, [str(store)]).exit_code == 0
