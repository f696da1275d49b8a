from pathlib import Path

import pytest

from raysft.errors import UsageError
from raysft.formats.load_recipe import load_recipe
from raysft.recipe.sources import split_weight


def written(tmp_path, text, encoding="utf-8"):
    (tmp_path / "recipe.yaml").write_text(text, encoding=encoding)
    return tmp_path / "recipe.yaml"


def mixed(sources):
    return [(source.path, source.weight, source.shuffle, source.format) for source in sources]


def test_a_flag_overrides_the_recipe_and_an_absent_flag_does_not(tmp_path):
    path = written(tmp_path, "model: a\nmax_length: 99\nsources: [x.jsonl]\nsteerlm: {scale: 9, mask_role: User}\n")
    recipe = load_recipe(path, model="b", max_length=None, steerlm={"mask_role": "Assistant", "scale": None})
    assert (recipe.model, recipe.max_length) == ("b", 99)
    assert (recipe.steerlm.scale, recipe.steerlm.mask_role) == (9, "Assistant")
    assert mixed(load_recipe(path, sources=["y.jsonl:2"]).sources) == [("y.jsonl", 2, True, None)]


def test_a_loaded_recipe_loads_again_unchanged():
    recipe = load_recipe(sources=[Path("a"), {"path": "b", "shuffle": False}], preset="verdict-zh", out=Path("store"))
    assert load_recipe(recipe) == recipe
    assert load_recipe(recipe.model_dump(mode="json")) == recipe


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: a\nmax_lenght: 3\n", r"recipe.yaml:2: unknown key `max_lenght`. Did you mean `max_length`\?"),
        ("max-length: 3\n", r"Did you mean `max_length`\?"),
        ("sources:\n- a\n- path: b\n  wieght: 2\n", r"recipe.yaml:4: .*`sources\[1\].wieght`. Did you mean `weight`"),
        ("system: Be brief.\n", r"unknown key `system`. It is a key of a source"),
        ("name: chats\n", r"unknown key `name`. It is a key of a source"),
        ("label: chats\n", r"unknown key `label`. (?!It is a key of a source)"),
        ("dataset: owner/name\n", r"unknown key `dataset`. Did you mean `sources`\?"),
        ("path: chats.jsonl\n", r"unknown key `path`. Did you mean `sources`\?"),
        ("languages: [en]\n", r"Did you mean `openassistant.languages`"),
        ("\nformat: alpacca\n", r"recipe.yaml:2: `format` is 'alpacca'.*Did you mean `alpaca`"),
        (
            "sources:\n- path: a\n  format: txet\n",
            r"recipe.yaml:3: .*should be one of preference, .*Did you mean `text`",
        ),
        ("seed: 1\nseed: 2\n", r"recipe.yaml:2: `seed` is also given on line 1"),
        ("model: a\nsources:\n\t- b\n", r"recipe.yaml:3: not valid YAML"),
        ("- a.jsonl\n", r"a recipe is a mapping"),
        ("encoding: klingon\n", r"recipe.yaml:1: .*no such text encoding"),
        ("sources: [a, ./a:2]\n", r"given twice"),
        ("data:\n  instruct_dta: a\n", r"recipe.yaml:2: .*Did you mean `instruct_data`"),
    ],
)
def test_a_mistake_names_its_line_and_remedy(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        load_recipe(written(tmp_path, text))


def test_a_wrong_flag_is_not_blamed_on_the_file(tmp_path):
    with pytest.raises(UsageError, match=r"^`max_length` is 1"):
        load_recipe(written(tmp_path, "max_length: 9\n"), max_length=1)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_yaml_is_read_as_people_write_it(tmp_path, encoding):
    text = "dedup: yes\r\neval_fraction: 1e-2\r\ntrain:\r\nsources: a:2\r\nopenassistant: {languages: [no]}\r\n"
    recipe = load_recipe(written(tmp_path, text, encoding))
    assert (recipe.dedup, recipe.eval_fraction, recipe.openassistant.languages) == (True, 0.01, ["no"])
    assert mixed(recipe.sources) == [("a", 2, True, None)]


@pytest.mark.parametrize(
    ("text", "path", "weight"),
    [
        ("a.jsonl", "a.jsonl", None),
        ("a.jsonl:5.", "a.jsonl", 5),
        ("s3://bucket/x:0.3", "s3://bucket/x", 0.3),
        ("s3://bucket:2", "s3://bucket", 2),
        ("hdfs://host:9000", "hdfs://host:9000", None),
        ("hdfs://host:9000:2", "hdfs://host:9000", 2),
        ("hdfs://host:9000/x:2", "hdfs://host:9000/x", 2),
        ("s3://b/x?endpoint_override=localhost:9000", "s3://b/x?endpoint_override=localhost:9000", None),
        ("s3://b/x?endpoint_override=localhost:9000:3", "s3://b/x?endpoint_override=localhost:9000", 3),
        (r"C:\data\x.jsonl", r"C:\data\x.jsonl", None),
        (r"C:\data\x.jsonl:1e-1", r"C:\data\x.jsonl", 0.1),
    ],
)
def test_a_weight_is_told_from_ports_and_drives(text, path, weight):
    assert split_weight(text) == (path, weight)


@pytest.mark.parametrize("weight", ["0", "-1", "nan", "inf"])
def test_a_weight_must_be_positive(weight):
    with pytest.raises(UsageError, match="positive"):
        split_weight(f"a.jsonl:{weight}")


def test_a_file_named_with_a_colon_keeps_its_name(tmp_path):
    (tmp_path / "at-12:30").touch()
    assert split_weight(f"{tmp_path}/at-12:30") == (f"{tmp_path}/at-12:30", None)


def test_a_preset_gives_defaults_that_the_user_overrides():
    assert load_recipe(preset="open-llama").max_length == 1024
    assert load_recipe(preset="open-llama", max_length=16).max_length == 16
    verdict = load_recipe({"verdict": {"accept": "yes"}}, preset="verdict-zh").verdict
    assert (verdict.accept, verdict.reject) == ("yes", "<v>拒绝</v><|im_end|>")


MISTRAL = """
data:
  data: "books.jsonl:0.5, web/"
  instruct_data: "s3://bucket/chats:3,tools.jsonl"
  eval_instruct_data: "held.jsonl"
model_id_or_path: /models/7B
lora: {rank: 64}
seq_len: 32768
seed: 7
"""


def test_a_mistral_finetune_file_loads_as_it_stands(tmp_path, capsys):
    recipe = load_recipe(written(tmp_path, MISTRAL), model="m")
    assert mixed(recipe.sources) == [
        ("books.jsonl", 0.5, False, "text"),
        ("web/", 1, False, "text"),
        ("s3://bucket/chats", 3, True, None),
        ("tools.jsonl", 1, True, None),
    ]
    assert mixed(recipe.eval) == [("held.jsonl", None, False, None)]
    assert (recipe.seed, recipe.dynamic_chunk_fn_call) == (7, True)
    assert "ignored keys: model_id_or_path (raysft's is model), lora, seq_len" in capsys.readouterr().err


def test_dynamic_chunking_without_shuffling_names_both_remedies():
    with pytest.raises(UsageError, match=r"shuffle: true, or .*dynamic_chunk_fn_call: false"):
        load_recipe({"data": {"instruct_data": "a", "instruct": {"shuffle": False}}})
    recipe = load_recipe(
        {"data": {"instruct_data": "a", "instruct": {"shuffle": False, "dynamic_chunk_fn_call": False}}}
    )
    assert (recipe.sources[0].shuffle, recipe.dynamic_chunk_fn_call) == (False, False)


def test_a_path_appears_once_across_text_and_chats():
    with pytest.raises(UsageError, match="given twice"):
        load_recipe({"data": {"data": "a:2", "instruct_data": "b,a"}})


def test_errors_show_no_credentials():
    with pytest.raises(UsageError) as raised:
        load_recipe(sources=["s3://me:hunter22@bucket/a"] * 2)
    assert "hunter22" not in str(raised.value)
