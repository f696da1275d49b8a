"""The keys and roles that raysft knows, and how a file's own spellings are matched to them.

Two names match when they are the same once squeezed, which keeps only their letters and digits, in lower case. So
`Messages` is `messages`, and `toolCalls` is `tool_calls`. To respell a row is to put it under raysft's own keys, by
those matches and by the recipe's `field_names`.
"""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

from raysft.accounting.tally import encodable
from raysft.reading.decode import to_json

ANSWERS = (
    *("completion", "output", "response", "assistant", "solution", "answer", "target", "targets", "outputs"),
    *("answers", "answer_key", "reply", "gpt", "bot", "ideal", "output_text"),
)
"""The keys of an answer, in the order in which they are preferred.

A worked `solution` holds more than its final `answer`.
"""
RANK_KEYS = ("rank", "ranking")
SCORE_KEYS = ("score", "overall_score", "rating", "reward", "helpfulness", *RANK_KEYS)
"""The keys that say how good an answer is, in the order in which they are preferred."""
OUTCOME_KEYS = ("success", "resolved", "correct", "is_correct")
"""Under these keys, false means that the record's answers failed their task."""
WEIGHT_KEYS = (
    *("weight", "loss_weight", "loss", "train", "loss_mask", "trainable", "training", "train_mask", "step_loss_mask"),
    *("calculate_loss", "compute_loss", "loss_scale", "sample_weight", "weights", "loss_weights"),
)
INVERTED_KEYS = ("masked", "is_masked", "no_loss", "skip_loss", "ignore_loss", "mask_sample")
"""Under these keys, true means that the message or the record is not trained."""
SYSTEM_KEYS = ("system", "system_prompt", "system_message", "system_instruction", "developer")
REASONING_KEYS = (
    *("reasoning", "reasoning_content", "thinking", "thought", "rationale", "cot", "complex_cot", "chain_of_thought"),
)
VARIABLE_KEYS = ("documents", "enable_thinking", "reasoning_effort", "model_identity", "builtin_tools")
"""These keys of a record are variables of well-known chat templates."""
TRACE_KEYS = (
    *("traj", "trajectory", "trace", "dialog", "dialogue", "chat", "turns", "msgs", "chat_history", "history"),
    *("transcript", "rollout", "utterances", "request"),
)
_OTHER_IMAGE_KEYS = """image_name image_path image_paths image_file image_files image_filename image_url image_urls img
img_path imgs picture photo screenshot file_name"""
IMAGE_KEYS = frozenset(["image", "images", *_OTHER_IMAGE_KEYS.split()])
"""`image` and `images` always hold images. The others do only where their values look like images."""
BOUNDARY_KEYS = (
    *("seq_lengths", "seq_lens", "sequence_lengths", "cu_seqlens", "seq_start_id"),
    *("position_ids", "document_ids", "attention_mask"),
)
"""These keys tell the sequences of a packed row apart in TRL, torchtune, FlashAttention, NeMo and LLaMA-Factory."""
_JOINED_KEYS = ("context", "system", "images")
"""Where a recipe gives one of these names to a key, what it holds is added to what the row has under that name."""
_OTHER_RECORD_KEYS = """
    messages interactions conversations conversation role from content text value tools available_tools functions
    tool_calls function_call tool_call_id name only_last chat_template_kwargs instruction input context output response
    answer question history prompt completion prompt_ids completion_ids chosen rejected preferred_output
    non_preferred_output label kto_tag message_tree_id message_id parent_id replies lang rank deleted labels mask type
    dataset reward I-sample I-all image images audio audios video videos chosen_response rejected_response
    rejected_messages chosen_messages response_chosen response_rejected
    query problem inputs user human assistant solution target targets outputs answer_key reply gpt
    bot contexts passage options choices candidates answers completions segments input_ids attention_mask
    completion_mask assistant_masks contents parts tool_config tool_responses train_detail training_detail call_id
    channel recipient content_type speaker author instructions request body params model_input model_output
    input_body_json responses_create_params ideal text_input input_text output_text
"""
RECORD_KEYS = (
    *_OTHER_RECORD_KEYS.split(),
    *sorted(IMAGE_KEYS),
    *BOUNDARY_KEYS,
    *OUTCOME_KEYS,
    *WEIGHT_KEYS,
    *INVERTED_KEYS,
    *SYSTEM_KEYS,
    *REASONING_KEYS,
    *VARIABLE_KEYS,
    *TRACE_KEYS,
)
"""The keys of records and of messages. A format's keys are found in any spelling once they are listed here."""
_OTHER_INNER_KEYS = """
    type text value content thought function name arguments parameters input args id call_id tool_use_id tool_call_id
    response output result begin_offset end_offset output_body_json
"""
INNER_KEYS = (*_OTHER_INNER_KEYS.split(), *WEIGHT_KEYS, *INVERTED_KEYS)
"""The keys of parts, of calls, and of the envelopes of a provider's response."""

_NOT_A_LETTER = re.compile(r"[\W_]+")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_YAML_WORD = re.compile(r"[^\W\d][\w-]*")
_YAML_CONSTANT = re.compile("(?i)yes|no|on|off|true|false|null")
_MOST_CACHED_KEY_SETS = 1000


@lru_cache(maxsize=4096)
def squeezed(name: str) -> str:
    """Return a name in lower case, with only its letters and digits."""
    return _NOT_A_LETTER.sub("", name).lower()


def spellings_in(row: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    """Return the row's spellings of those of `keys` that it has, in the order of `keys`.

    This is for keys that are metadata in most records, and so are not respelled.
    """
    row_keys = {squeezed(str(key)): key for key in row}
    return [row_keys[squeezed(key)] for key in keys if squeezed(key) in row_keys]


def words(name: str) -> list[str]:
    """Return the words of a name in any style, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def yaml_key(key: str) -> str:
    """Return a key as a user must type it in a recipe, with quotes where YAML needs them."""
    if _YAML_WORD.fullmatch(key) and not _YAML_CONSTANT.fullmatch(key):
        return key
    return to_json(encodable(key)).decode()


_ROLE_SPELLINGS = {
    "system": "system developer",
    "user": "user human prompter",
    "assistant": "assistant gpt chatgpt bing bard bot model ai",
    "tool": "tool observation function function_response tool_response tool_result ipython",
    "function_call": "function_call tool_call",
}
ROLES = {squeezed(spelling): role for role, spellings in _ROLE_SPELLINGS.items() for spelling in spellings.split()}
"""raysft's name for each squeezed spelling of a role."""


class Spellings:
    """This respells the keys that raysft knows or that the recipe maps, and leaves the others as they are."""

    def __init__(self, field_names: Mapping[str, str], keys: Iterable[str] = RECORD_KEYS) -> None:
        known_keys = {squeezed(key): key for key in keys}
        self._mapped_keys = {
            squeezed(file_key): known_keys.get(squeezed(key), key) for file_key, key in field_names.items()
        }
        self._all_keys = known_keys | self._mapped_keys
        self.maps_names = bool(field_names)
        self._renames_by_keys: dict[tuple[str, ...], dict[str, str]] = {}

    def known(self, key: str) -> str | None:
        """Return raysft's name for a file's key, if it has one."""
        return self._all_keys.get(squeezed(key))

    def is_mapped_to(self, key: str) -> bool:
        """Return whether the recipe gives some key this name."""
        return key in self._mapped_keys.values()

    def respelled(self, row: dict[str, Any]) -> dict[str, Any]:
        """Return the row under raysft's keys and without nulls. It is the same object if nothing changes."""
        if None in row.values():
            row = {key: value for key, value in row.items() if value is not None}
        row_keys = tuple(row)
        renames = self._renames_by_keys.get(row_keys)
        if renames is None:
            if len(self._renames_by_keys) > _MOST_CACHED_KEY_SETS:
                self._renames_by_keys.clear()
            renames = self._renames_by_keys[row_keys] = self._find_renames(row_keys)
        if not renames:
            return row
        respelled = {key: value for key, value in row.items() if key not in renames}
        for file_key, key in renames.items():
            if key in _JOINED_KEYS and respelled.get(key) and squeezed(file_key) in self._mapped_keys:
                respelled[key] = _join_values(key, respelled[key], row[file_key])
            else:
                respelled[key] = row[file_key]
        return respelled

    def _find_renames(self, row_keys: tuple[str, ...]) -> dict[str, str]:
        renames = {}
        for file_key in row_keys:
            if not isinstance(file_key, str):
                continue
            key = self.known(file_key)
            if not key or key == file_key:
                continue
            # A name that the recipe maps wins over a key that is there already. A mere respelling does not.
            if key not in row_keys or squeezed(file_key) in self._mapped_keys:
                renames[file_key] = key
        return renames


def _join_values(key: str, first: Any, second: Any) -> Any:
    if first == second or not second:
        return first
    if key != "images" and isinstance(first, str) and isinstance(second, str):
        return f"{first}\n\n{second}"
    return [*as_list(first), *as_list(second)]


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]
