from pathlib import Path

from tests.support import chat, write_jsonl

SPIDERS = (
    "Spiders have eight legs and ants have six, so how many legs do three spiders and two ants have together, "
    "if none of them has lost a leg during the long cold winter?"
)
TRAINS = "Trains leave the station every twelve minutes, so how many leave within two hours?"


def test_of_two_leaks_the_turn_and_the_question_that_are_shown_belong_to_the_same(raysft):
    write_jsonl(Path("test.jsonl"), [{"question": SPIDERS}, {"question": TRAINS}])
    most_of_one_and_all_of_another = chat(SPIDERS.removesuffix(" cold winter?"), "36.", TRAINS, "Ten.")
    others = [chat(f"question {number}", "answer") for number in range(9)]
    write_jsonl(Path("a.jsonl"), [most_of_one_and_all_of_another, *others])
    Path("r.yaml").write_text("{sources: [a.jsonl], decontaminate: [test.jsonl]}")
    shown = raysft("inspect", "a.jsonl:1", "--recipe", "r.yaml").out
    assert "it has 100% of the question at test.jsonl:2" in shown
    assert (shown.count("Trains leave"), shown.count("Spiders")) == (2, 0)
