"""Read each trace format as native rows, and refuse a file that is plainly in another one."""

import json
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from edgeproof.errors import StepError
from flows.frontier import BLOCK_TOKENS, azure, chat
from flows.frontier.rows import Row, is_json_array, read_rows, whole

FORMATS = ("native", "mooncake", "azure", "bailian", "tau-bench")
MOONCAKE_BLOCK_TOKENS = 512
# tau-bench records no times, so these stand in for them.
CONVERSATION_GAP_S, TURN_GAP_S = 30, 50
MAX_CONVERSATION_BYTES = 1 << 30  # of all its requests, each of which repeats those before it
# Its multiples spread evenly over [0, 1), where hashes of a few dozen conversations bunch up.
_GOLDEN_RATIO = 0.6180339887498949
_ROWS_TO_RECOGNIZE = 50
_NATIVE_ONLY = {"hash_block_tokens", "prompt_token_ids", "messages", "prompt"}


def read_trace(path: Path, format: str, count_tokens: Callable[[str, Row], int]) -> Iterator[Row]:
    fitting = _fitting_formats(path, format)
    if format not in fitting:
        raise StepError(
            f"{path.name} is in the {fitting[0]} format, not {format}. Give FORMAT={fitting[0]} "
            '(or "format" in a windows file).'
        )
    if format == "tau-bench":
        return _tau_bench(path, count_tokens)
    readers = {"native": read_rows, "mooncake": _mooncake, "azure": azure.read, "bailian": _bailian}
    return readers[format](path)


def _fitting_formats(path: Path, declared: str) -> list[str]:
    """The formats that the first rows allow, likeliest first."""
    if not is_json_array(path) and azure.find_header(azure.lines_of(path)):
        return ["azure"]
    try:
        shapes = [_shape(row.fields) for row in islice(read_rows(path), _ROWS_TO_RECOGNIZE)]
    except StepError:
        return [declared]  # whose reader names the line
    if not shapes:
        raise StepError(f"{path.name} holds no requests. Give a trace with at least one row.")
    always, ever = set.intersection(*shapes), set.union(*shapes)
    if "conversation" in always:
        return ["tau-bench"]
    if "chained" in always:
        return ["bailian"]
    if "mooncake" in always and "small blocks" not in always:
        return ["mooncake"]
    could_be_mooncake = "bare ids" in ever and (
        "mooncake" in always or "small blocks" not in always
    )
    possible = {
        "native": True,
        "mooncake": could_be_mooncake,
        "bailian": "chained" in ever,
        "tau-bench": "conversation" in ever,
    }
    return [name for name, fits in possible.items() if fits]


def _shape(fields: dict[str, Any]) -> set[str]:
    ids, length = fields.get("hash_ids"), whole(fields.get("input_length"))
    bare = isinstance(ids, list) and not _NATIVE_ONLY & fields.keys()

    def one_id_per(tokens: int) -> bool:
        return isinstance(ids, list) and type(length) is int and len(ids) == -(-length // tokens)

    anonymous = bare and not {"session_id", "sampling_u"} & fields.keys()
    traits = {
        "conversation": "traj" in fields and "timestamp" not in fields,
        "chained": anonymous and {"chat_id", "parent_chat_id"} <= fields.keys(),
        "bare ids": bare,
        "mooncake": anonymous and one_id_per(MOONCAKE_BLOCK_TOKENS),
        "small blocks": one_id_per(BLOCK_TOKENS),
    }
    return {trait for trait, present in traits.items() if present}


def _mooncake(path: Path) -> Iterator[Row]:
    for row in read_rows(path):
        row.fields.update(timestamp=row.timestamp() / 1000, hash_block_tokens=MOONCAKE_BLOCK_TOKENS)
        yield row


def _bailian(path: Path) -> Iterator[Row]:
    parents: dict[str, str] = {}
    for row in read_rows(path):
        chat_id, parent = row.key("chat_id"), row.key("parent_chat_id")
        if parents.setdefault(chat_id, parent) != parent:
            raise row.error("parent_chat_id", "the same in all rows of one 'chat_id'")
    roots: dict[str, str] = {}
    for row in read_rows(path):
        link, chain = row.key("chat_id"), set()
        while link not in roots and parents.get(link, "-1") != "-1":
            if link in chain:
                raise row.error("parent_chat_id", "an earlier chat, but its chain is a loop")
            chain.add(link)
            link = parents[link]
        root = roots.get(link, link)
        roots.update(dict.fromkeys(chain, root))
        row.fields.update(session_id=root, hash_block_tokens=BLOCK_TOKENS)
        yield row


def _tau_bench(path: Path, count_tokens: Callable[[str, Row], int]) -> Iterator[Row]:
    """Each assistant message answers one request, whose prompt is all the messages before it."""
    for number, row in enumerate(read_rows(path)):
        messages = chat.renderable(row, "traj")
        replies = [place for place, m in enumerate(messages) if place and m["role"] == "assistant"]
        if len(replies) * row.size > MAX_CONVERSATION_BYTES:
            raise row.error("traj", "shorter: its size times its replies is over 1 GiB")
        for turn, place in enumerate(replies):
            calls = [call.get("function", call) for call in messages[place].get("tool_calls") or []]
            written = [json.dumps(call, ensure_ascii=False) for call in calls]
            reply = "\n".join(filter(None, [messages[place]["content"], *written]))
            fields = {
                "timestamp": CONVERSATION_GAP_S * number + TURN_GAP_S * turn,
                "session_id": str(number),
                "sampling_u": number * _GOLDEN_RATIO % 1,
                "messages": row.fields["traj"][:place],
                "output_length": max(1, count_tokens(reply, row)),  # an empty reply still ends
            }
            yield Row(fields, row.index, row.where, row.size)
