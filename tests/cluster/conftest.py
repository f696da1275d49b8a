import gzip
import json
import random
import string

import pytest
import yaml

from raysft import files
from tests.cluster.runs import Autoscaling, checksums
from tests.cluster.servers import S3
from tests.support import chat, run_cli


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.close()


@pytest.fixture(scope="module")
def scaling():
    cluster = Autoscaling()
    try:
        cluster.wait_until_up()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture(scope="session")
def recipe(s3, tiny_tokenizer, tmp_path_factory):
    """A recipe file for about 40 splits on S3, plain and compressed, with a few malformed lines."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 8))) for _ in range(2000)]

    def lines(count):
        texts = ([" ".join(chance.choices(words, k=chance.randint(3, 15))) for _ in range(4)] for _ in range(count))
        return "".join(json.dumps(chat(*turns)) + ("\n" if at % 999 else "}\n") for at, turns in enumerate(texts))

    s3.put_uncompressed("chats/a.jsonl", lines(12_000).encode())
    files.write_bytes(s3.url("chats/b.jsonl.gz"), gzip.compress(lines(2_000).encode()))
    path = tmp_path_factory.mktemp("recipe") / "recipe.yaml"
    settings = {"model": tiny_tokenizer, "max_length": 512, "eval_fraction": 0.002, "split_bytes": 1 << 17}
    path.write_text(yaml.safe_dump({"sources": [s3.url("chats")], **settings}))
    return str(path)


@pytest.fixture(scope="session")
def unbroken_store(recipe, tmp_path_factory):
    """The store of a run in one process that nothing disturbs."""
    store = tmp_path_factory.mktemp("unbroken") / "store"
    result = run_cli("prepare", "--recipe", recipe, "--out", store)
    assert result.returncode == 0, result.stderr
    return str(store)


@pytest.fixture(scope="session")
def unbroken(unbroken_store):
    """The checksums of that store."""
    shards, counts, rejects = checksums(unbroken_store)
    assert len(shards) > 30 and counts["records"] == 14_000 and counts["rejected"] == 16
    return shards, counts, rejects
