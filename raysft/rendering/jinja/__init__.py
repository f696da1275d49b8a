"""This package renders chats with a model's own Jinja chat template, and finds the text to train. It has two paths.

The *definition* (`definition.py`) is slow and plain. It renders the chat without a turn and then with it, and trains
what the turn adds. That takes two renderings for each turn, so its time grows with the square of a chat's length.

The *fast path* (`fast_path.py`) runs the template on placeholders, once for all the chats that look alike, and then
only fills in their texts. It is checked against the definition, and raises `Unsure` where it might differ from it.

    chat:   user "Hi", assistant "Hello"
    shape:  user {0},  assistant {1}
    runs:   "<user>{0}<end>", "<assistant>{1}<end>"    Here "<end>" is the seam, and "{1}<end>" is trained.

- A *placeholder* is one private-use character that stands for a text, as {0} and {1} do above.
- A *shape* is a message or a chat with placeholders for its texts (`shapes.py`).
- The *watch* is a sandbox that lets a template copy a placeholder, and stops it from looking inside (`watch.py`).
- A *guard* is a condition that the real texts must meet, such as not holding a word that the template seeks.
- A *round* is an assistant turn with the messages since the last one, and is rendered once for its shape (`rounds.py`).
- The *seam* is the template's end-of-turn token, after which tokenizing starts afresh.
- A *run* is the text from one seam to the next, which has the same tokens wherever it stands.
- A *layout* lists the runs of a chat's shape, and describes each sample as a few ranges of them (`layout.py`).
- A *trial* is a made-up chat that is checked against the definition in place of a long one (`trials.py`).

Both paths use what is learned of a template from *probes*, which are tiny made-up chats (`probes.py`, `template.py`).
"""
