"""The report, in a real browser."""

import re
from pathlib import Path

import pytest

from raysft.formats.load_recipe import load_recipe
from raysft.inspecting.report.page import report_html
from raysft.preparing.prepare import prepare_store
from tests.groups import prepared
from tests.inspecting.browser import chromium, visit
from tests.support import chat, write_jsonl

MARKUP = (
    """</script></span><script>document.title="ran"</script><img src=x onerror="document.title='ran'"> &amp; {{ 7 }}"""
)
ODD_NAME = '<img src=x>"&.jsonl'


@pytest.fixture(scope="module")
def store(tmp_path_factory, tiny_tokenizer):
    folder = tmp_path_factory.mktemp("report")
    plain = [chat(f"question {number}", "river " * (number % 9 + 1)) for number in range(60)]
    odd = [
        chat("q", f"{MARKUP} <|im_end|> \x1b 自行车"),
        chat("alone"),
        {"messages": [{"role": MARKUP, "content": ""}]},
    ]
    odd += [chat("q", "word " * 300), chat("q", "x" * 150)]
    sources = [write_jsonl(folder / "plain.jsonl", plain) + ":3", write_jsonl(folder / ODD_NAME, odd)]
    keys = {"model": tiny_tokenizer, "out": str(folder / "<b>store"), "max_length": 256, "layout": "tree"}
    recipe = load_recipe(sources=sources, template_variables={"note": MARKUP}, max_lost=1, **keys)
    return prepare_store(recipe, prefer_here=True)


@pytest.fixture(scope="module")
def file(store):
    path = Path(store.path) / "report.html"
    path.write_text(report_html(store, 20), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def browser(running, file):
    visit(running, file)
    return running


def texts(browser, selector):
    return browser.execute_script(
        "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
    )


def waterfall(browser, part):
    sizes = [int(text.replace(",", "").replace("−", "-")) for text in texts(browser, f"#{part} .row b")]
    return dict(zip(texts(browser, f"#{part} .row span"), sizes, strict=True))


def test_data_that_looks_like_markup_stays_text_and_nothing_is_fetched(browser):
    assert browser.title == "<b>store · raysft report"
    assert (len(texts(browser, "script")), texts(browser, "img")) == (1, [])
    assert f"{MARKUP} <|im_end|> \\x1b 自行车" in texts(browser, "article .target:not(.special)")
    assert set(texts(browser, "article .special")) == {"<|im_start|>", "<|im_end|>"}
    assert any("</script>" in text for text in texts(browser, "#left-out li"))
    assert any(name.endswith(ODD_NAME) for name in texts(browser, "option"))
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


def test_the_waterfalls_name_every_loss_and_add_up(browser, store):
    losses = {f"{entry['kind']} as {entry['reason']}": -1 for entry in store.rejects()}
    assert len(losses) == 3
    assert waterfall(browser, "records") == {"read": 65, **losses, "kept": 62}
    samples = list(store.samples())
    before, lost, in_samples, context, trained = waterfall(browser, "tokens").values()
    assert lost < -256
    assert before + lost == in_samples == sum(len(sample.ids) for sample in samples)
    assert in_samples + context == trained == sum(sample.trained_tokens for sample in samples)
    assert list(waterfall(browser, "trees").values()) == [in_samples, sum(len(pack.ids) for pack in store.packs())]


def test_histograms_count_every_sample_and_pack_in_its_bucket(browser, store):
    titles = browser.execute_script(
        "return [...document.querySelectorAll('.bars')].map(bars => [...bars.children].map(bar => bar.title))"
    )
    samples = list(store.samples())
    fills = [-(-100 * len(pack.ids) // 256) for pack in store.packs()]
    measured = [len(sample.ids) for sample in samples], [sample.trained_tokens for sample in samples], fills
    for bars, values in zip(titles, measured, strict=True):
        buckets = [list(map(int, re.findall(r"\d+", title))) for title in bars]
        assert sum(count for _, _, count in buckets) == len(values)
        assert all(count == sum(low <= value <= high for value in values) for low, high, count in buckets)


def test_the_mix_is_shown_as_asked_for_and_as_drawn(browser, store):
    asked, drawn, _ = (float(text[:-1]) for text in texts(browser, "#mix .row b")[:3])
    assert asked == 75
    assert abs(drawn - asked) <= 100 / store.counts["packs"]


def test_the_mix_says_what_a_weight_does_to_the_other_sources(running, tmp_path, tiny_tokenizer):
    rows = [chat(f"question {number}", "river " * 9) for number in range(40)]
    sources = [write_jsonl(tmp_path / "large.jsonl", rows), write_jsonl(tmp_path / "small.jsonl", rows[:2]) + ":1"]
    store = prepared(tmp_path / "store", sources, tiny_tokenizer, "sft", max_length=96)
    file = tmp_path / "report.html"
    file.write_text(report_html(store), encoding="utf-8")
    visit(running, file)
    [note] = texts(running, "#mix .notes")
    assert "gets weight 1" in note and "large.jsonl 0.5" in note


def test_samples_can_be_stepped_through_filtered_and_searched(browser):
    def shown():
        return texts(browser, "output")[0], texts(browser, "article:not([hidden])")

    count, first = shown()
    assert (count, len(first)) == ("1 of 20", 1)
    browser.find_element("id", "next").click()
    assert shown()[0] == "2 of 20"
    assert shown()[1] != first
    browser.find_elements("css selector", "option")[2].click()
    browser.find_element("id", "previous").click()
    assert shown()[0] == "2 of 2"
    browser.find_element("css selector", "input").send_keys("ONERROR")
    assert shown()[0] == "1 of 1"
    assert MARKUP in shown()[1][0]


def test_it_fits_a_phone_and_follows_the_colour_scheme(browser, file):
    brightness = {}
    for scheme in ("light", "dark"):
        visit(browser, file, 360, scheme)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= 360
        colour = browser.execute_script("return getComputedStyle(document.body).backgroundColor")
        brightness[scheme] = int(re.search(r"\d+", colour)[0])
    assert brightness["dark"] < 60 < 200 < brightness["light"]


def test_the_command_writes_the_same_page_wherever_it_is_asked_to(raysft, prepared):
    write_jsonl(Path("a.jsonl"), [chat("q", "a " * 4000)])
    prepared("a.jsonl", max_length=16384)
    written = Path(raysft("report", "store").out.strip())
    assert written == Path("store/report.html").resolve()
    assert "characters not shown" in written.read_text()
    assert raysft("report", "store", "--out", "-").out == written.read_text()
    assert raysft("report", "store", "--out", "deep/bare.html", "--samples", 0).status == 0
    assert "<article" not in Path("deep/bare.html").read_text()
    assert (raysft("verify", "store").status, raysft("report", "store", "--out", "deep").status) == (0, 2)
    assert "raysft prepare" in raysft("report", "deep").err


def test_the_answers_of_a_group_stand_side_by_side(running, tmp_path, tiny_tokenizer):
    rows = [{"prompt": "Q", "responses": ["no", MARKUP, "so-so"], "scores": [2, 9, 1]}]
    store = prepared(tmp_path / "store", [write_jsonl(tmp_path / "a.jsonl", rows)], tiny_tokenizer)
    file = tmp_path / "report.html"
    file.write_text(report_html(store), encoding="utf-8")
    visit(running, file)
    assert [title.split(",")[0] for title in texts(running, ".answers h4")] == ["score 9", "score 2", "score 1"]
    assert texts(running, ".answers .target:not(.special)") == [MARKUP, "no", "so-so"]
    assert waterfall(running, "groups") == {"better answer is longer": 2, "better answer is not longer": 1}
    tops = running.execute_script("return [...document.querySelectorAll('.answers h4')].map(e => e.offsetTop)")
    assert tops[0] == tops[1] and running.title != "ran"


def test_the_page_of_a_diff_marks_what_differs_and_keeps_markup_as_text(running, raysft, tmp_path, tiny_tokenizer):
    def store_of(name, rows, **keys):
        keys |= {"model": tiny_tokenizer, "out": str(tmp_path / name), "max_length": 512, "max_rejects": 1}
        recipe = load_recipe(sources=[write_jsonl(tmp_path / ODD_NAME, rows)], max_lost=1, **keys)
        return prepare_store(recipe, prefer_here=True).path

    same = chat("same", "bread")
    old = store_of("<b>old", [same, chat("gone", "<img src=x>"), chat("edited", "by the river")])
    template = tmp_path / "template.jinja"
    template.write_text("{# </div><img src=x> #}" + Path(tiny_tokenizer, "chat_template.jinja").read_text())
    new_rows = [same, {"messages": [{"role": MARKUP, "content": ""}]}, chat("edited", "by the<img src=x>")]
    new_rows.append(chat("new", "<script>"))
    new = store_of("new", new_rows, chat_template=str(template), template_variables={"note": MARKUP})
    assert raysft("diff", old, new, "--to", "diff.html").status == 0

    visit(running, tmp_path / "diff.html", 360)
    assert running.title == "<b>old → new · raysft diff"
    assert (len(texts(running, "script")), texts(running, "img")) == (1, [])
    assert texts(running, ".figures dd") == ["1", "1", "1", "1"]
    assert texts(running, "#changed .pair .differs") == [" river", "<img src=x>"]
    assert texts(running, "#removed .example .target:not(.special)") == ["<img src=x>"]
    assert texts(running, "#added .example .target:not(.special)") == ["<script>"]
    assert f"{ODD_NAME}:2: its line is rejected" in texts(running, "#removed h3")[0]
    assert "</div><img src=x>" in texts(running, "#settings .new")[1]
    assert running.execute_script("return document.documentElement.scrollWidth") <= 360
    assert running.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert running.get_log("browser") == []
