"""What the readers of OpenHands' trajectories and of its SDK share: the step, and the wording of a command's result."""

from dataclasses import dataclass, field

from raysft.formats.context import Context
from raysft.formats.sessions.events import LogEvent
from raysft.formats.sessions.known import KnownFields, field_gaps
from raysft.formats.sessions.turns import Gap, Turn
from raysft.formats.values import Row

CONDENSATION_FIELDS = "forgotten_event_ids forgotten_events_start_id forgotten_events_end_id summary summary_offset"
_COMMAND_METADATA = KnownFields(
    "prefix suffix working_dir py_interpreter_path exit_code", unreported="pid username hostname"
)


@dataclass
class OpenHandsStep:
    """An event, and what it adds to what the model sees."""

    event: LogEvent
    parent: int | None = None
    """The index of the step that it goes on from."""
    turns: list[Turn] = field(default_factory=list)
    tools: list[Row] = field(default_factory=list)
    condensation: Row | None = None


def command_result(output: str, metadata: Row, gaps: list[Gap], context: Context) -> str:
    """Return a command's output with the lines that OpenHands puts around it, and add unknown metadata to `gaps`."""
    gaps += field_gaps("a command's metadata", metadata, _COMMAND_METADATA, context)
    lines = [f"{metadata.get('prefix') or ''}{output}{metadata.get('suffix') or ''}"]
    if metadata.get("working_dir"):
        lines.append(f"[Current working directory: {metadata['working_dir']}]")
    if metadata.get("py_interpreter_path"):
        lines.append(f"[Python interpreter: {metadata['py_interpreter_path']}]")
    if metadata.get("exit_code") not in (None, -1):
        lines.append(f"[Command finished with exit code {metadata['exit_code']}]")
    return "\n".join(lines)
