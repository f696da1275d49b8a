"""Replay the lines of a Codex rollout, to find what the model saw at each of its answers.

The history is built as Codex builds it when a session is resumed. The lists are those of openai/codex's history crate
at cb6be26 and of its rollout crate at 012c360, with what Codex 0.177.4 adds.
"""

from raysft.formats.chat.tree import check_tree_size
from raysft.formats.context import Context
from raysft.formats.sessions.codex_answers import as_chat
from raysft.formats.sessions.codex_items import CUT_OFF, first_text, is_request, item_turns
from raysft.formats.sessions.codex_rollouts import kind_and_payload
from raysft.formats.sessions.events import LogEvent, note_status, note_unread, object_under, objects_under, without
from raysft.formats.sessions.known import KnownFields, field_gaps, name_set
from raysft.formats.sessions.threads import Thread, build_thread
from raysft.formats.sessions.turns import NO_SUMMARY, Gap, Turn, as_history, is_from_model, is_trained, make_turn
from raysft.formats.sessions.unknown import unknown_status_gaps
from raysft.formats.values import Row, number
from raysft.reading.decode import to_json

_LINE = KnownFields("type payload ordinal", unseen="timestamp metadata")
_SESSION_META = KnownFields(
    "type id base_instructions forked_from_id history_base subagent_history_start_ordinal source parent_thread_id",
    # `instructions` is repeated as a message. `dynamic_tools` has only a few of the session's tools.
    unseen="""timestamp session_id cwd git originator cli_version thread_source model_provider instructions
    dynamic_tools account_scoped creator_user_id creator_account_id attached_thread forked_from_ordinal_exclusive
    runtime_workspace_roots agent_nickname agent_role agent_type agent_path selected_capability_roots memory_mode
    history_mode multi_agent_version context_window""",
)
_COMPACTED = KnownFields(
    "type message replacement_history",
    unseen="""replacement_history_metadata mcp_resource_origins window_number first_window_id previous_window_id
    window_id compaction_response_id latest_token_usage_record resume_metadata retained_context guardian_history""",
)
_AGENT_MESSAGE = KnownFields(
    "type content encrypted_content",
    unseen="id author recipient other_recipients trigger_turn metadata internal_chat_message_metadata_passthrough",
)
_ROLLBACK = KnownFields("type num_turns")
_UNSEEN_LINES = name_set(
    """turn_context world_state token_usage_record inter_agent_communication_metadata retained_context
    security_risk_score realtime_item dynamic_tools_updated id_allocation state"""
)
"""What the model is told of a turn's context or of the world's state is logged as a message too."""
_UNSEEN_EVENTS = name_set(
    """token_count task_started turn_started task_complete turn_complete turn_aborted error warning stream_error
    user_message agent_message agent_reasoning agent_reasoning_raw_content item_started item_completed
    context_compacted thread_settings_applied thread_goal_updated thread_name_updated thread_queue_changed
    session_configured entered_review_mode exited_review_mode undo_completed guardian_assessment guardian_warning
    exec_command_begin exec_command_end patch_apply_begin patch_apply_end mcp_tool_call_begin mcp_tool_call_end
    web_search_begin web_search_end image_generation_begin image_generation_end view_image_tool_call plan_update
    turn_diff dynamic_tool_call_request dynamic_tool_call_response hook_started hook_completed sub_agent_activity
    collab_agent_spawn_end collab_agent_interaction_end collab_waiting_end collab_close_end collab_resume_end"""
)
_TASK_STARTS = ("task_started", "turn_started")
_TASK_ENDS = ("task_complete", "turn_complete")


class CodexHistory:
    """The turns that the model sees so far. A thread ends wherever earlier turns are replaced or taken back."""

    def __init__(self, start: LogEvent, system_turns: list[Turn], context: Context) -> None:
        self.turns: list[Turn] = []
        self.threads: list[Thread] = []
        self._start = start
        self._system_turns = system_turns
        self._context = context
        self._task_start = 0
        """The index in `turns` at which the current task began. An interruption or an error is about no earlier one."""
        self._rollback_count = 0
        self._rollback_bytes = 0
        """The size of the threads that rollbacks end. Each repeats the history, so the limits of a tree hold."""

    def mark_as_inherited(self) -> None:
        """Make history of all turns so far. They are another rollout's, and are trained there."""
        self.turns = as_history(self.turns)
        self.threads.clear()

    def end_thread(self) -> None:
        if any(map(is_trained, self.turns)):
            turns = [*self._system_turns, *as_chat(self.turns, self._context)]
            self.threads.append(build_thread(self._start, turns, self._context))

    def add_line(self, line: LogEvent) -> None:
        context = self._context
        kind, payload = kind_and_payload(line.row)
        if kind == "compacted":  # it comes first, so that the line's own gaps open the new history
            self._compact(line, payload)
        if kind == "event_msg" or kind in _UNSEEN_LINES:
            note_unread(line.row, ("type", "payload", "record_type"), context)
        elif "payload" in line.row:
            self.turns += field_gaps(f"a line `{kind:.60}`", line.row, _LINE, context)

        if kind == "response_item":
            self._add_item(payload, object_under(line.row, "metadata"))
        elif kind == "event_msg":
            self._add_screen_event(payload)
        elif kind == "session_meta":
            self.turns += field_gaps("`session_meta`", payload, _SESSION_META, context)
        elif kind == "inter_agent_communication":
            self._add_agent_message(payload)
        elif kind in _UNSEEN_LINES:
            note_status(kind, payload, context)
        elif kind != "compacted":
            self.turns += unknown_status_gaps("a line", kind, payload, context)

    def _add_item(self, item: Row, metadata: Row) -> None:
        turns = item_turns(item, self._context)
        if turns and is_from_model(turns[-1]):
            # Codex logs three texts in the model's name that answer nothing in this history: a summary, whose request
            # it does not log, the findings of a review, and a message from another agent.
            is_summary = metadata.get("compaction_output")
            follows_review = bool(self.turns) and first_text(self.turns[-1]).startswith("<user_action>")
            is_from_agent = first_text(turns[-1]).startswith('{"author":"/')
            if is_summary or follows_review or is_from_agent:
                turns = as_history(turns)
        self.turns += turns

    def _add_agent_message(self, payload: Row) -> None:
        self.turns += field_gaps("`inter_agent_communication`", payload, _AGENT_MESSAGE, self._context)
        part_kind = "encrypted_content" if payload.get("encrypted_content") else "input_text"
        item = {"type": "agent_message", "content": [{"type": part_kind, "text": payload.get("content")}]}
        self.turns += item_turns(item, self._context)

    def _add_screen_event(self, payload: Row) -> None:
        kind = str(payload.get("type"))
        if kind == "thread_rolled_back":
            self._roll_back(payload)
            return
        if kind not in _UNSEEN_EVENTS:
            self.turns += unknown_status_gaps("an event", kind, without(payload, {"type"}), self._context)
            return
        note_status(kind, payload, self._context)
        has_failed = kind in _TASK_ENDS and payload.get("error")
        if has_failed or kind in ("turn_aborted", "error"):
            self._cut_off_last_answer()
        if kind in _TASK_STARTS or kind in _TASK_ENDS:
            self._task_start = len(self.turns)

    def _cut_off_last_answer(self) -> None:
        answer = self._last_answer()
        self.turns[answer] = [item | {CUT_OFF: True} for item in self.turns[answer] if isinstance(item, dict)]

    def _last_answer(self) -> slice:
        """Return the place of the model's items that end the history, before any gap or notice of an interruption."""
        end = len(self.turns)
        while end > self._task_start and _is_gap_or_abort_notice(self.turns[end - 1]):
            end -= 1
        start = end
        while start > self._task_start and is_from_model(self.turns[start - 1]):
            start -= 1
        return slice(start, end)

    def _roll_back(self, payload: Row) -> None:
        """End the thread, and take back the last requests with all that followed them."""
        self._rollback_count += 1
        self._rollback_bytes += len(to_json([turn for turn in self.turns if isinstance(turn, dict)]))
        check_tree_size(self._rollback_count, self._rollback_bytes, self._context)
        self.end_thread()

        request_count = int(number("num_turns", payload.get("num_turns")))
        request_indices = [index for index, turn in enumerate(self.turns) if is_request(turn)]
        if request_indices and request_count > 0:
            taken_back = request_indices[-request_count:]
            del self.turns[taken_back[0] :]
        self._task_start = len(self.turns)
        self.turns += field_gaps("`thread_rolled_back`", payload, _ROLLBACK, self._context)

    def _compact(self, line: LogEvent, payload: Row) -> None:
        """End the thread, and begin a new history with what the compaction kept."""
        summary = str(payload.get("message") or "").strip()
        replacement = objects_under(payload, "replacement_history")
        self._untrain_summary(summary)
        self.end_thread()
        kept = self._turns_after_compaction(summary, replacement)
        self._start = line
        self.turns = [*field_gaps("`compacted`", payload, _COMPACTED, self._context), *as_history(kept)]
        self._task_start = len(self.turns)

    def _untrain_summary(self, summary: str) -> None:
        """Make history of the last answer if it is the summary, which older rollouts do not mark as one."""
        answer = self._last_answer()
        answer_items = self.turns[answer]
        if not answer_items:
            return
        text = first_text(answer_items[-1]).strip()
        if text and summary.endswith(text):
            self.turns[answer] = as_history(answer_items)

    def _turns_after_compaction(self, summary: str, replacement: list[Row]) -> list[Turn]:
        if replacement:
            turns = [turn for item in replacement for turn in item_turns(item, self._context)]
        elif summary:  # the new history is not logged, and Codex keeps the requests
            turns = list(filter(is_request, self.turns))
        else:
            return [NO_SUMMARY]
        if summary and to_json(summary)[1:-1] not in to_json(replacement):
            turns.append(make_turn("user", summary))
        return turns


def _is_gap_or_abort_notice(turn: Turn) -> bool:
    return isinstance(turn, Gap) or first_text(turn).startswith("<turn_aborted>")
