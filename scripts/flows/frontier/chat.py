"""Chat messages as APIs log them, made into what a chat template expects."""

import json
from functools import lru_cache
from typing import Any

from flows.frontier.rows import Row

_parsed = lru_cache(maxsize=256)(json.loads)  # each request of a chat repeats its earlier calls


def renderable(row: Row, field: str = "messages") -> list[dict[str, Any]]:
    messages = row.fields.get(field)
    if not isinstance(messages, list) or not messages:
        raise row.error(field, "a list of at least one message")
    result = []
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise row.error(field, "a list of objects that each have a 'role'")
        if not isinstance(message.get("content"), str):
            message = {**message, "content": _text(message.get("content"), row, field)}
        if calls := message.get("tool_calls"):
            if not _objects(calls):
                raise row.error(field, "messages whose 'tool_calls' are lists of objects")
            message = {**message, "tool_calls": [_with_parsed_arguments(call) for call in calls]}
        result.append(message)
    return result


def tools(row: Row) -> list[dict[str, Any]] | None:
    if row.has("tools") and not _objects(row.fields["tools"]):
        raise row.error("tools", "a list of objects")
    return row.fields.get("tools")


def _objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def _text(content: Any, row: Row, field: str) -> str:
    if content is None:
        return ""
    if _objects(content) and all(
        part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    ):
        return "\n".join(part["text"] for part in content)
    raise row.error(field, "messages whose 'content' is text, null or a list of text parts only")


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(call.get("function"), dict):
        return {**call, "function": _with_parsed_arguments(call["function"])}
    try:
        arguments = _parsed(call["arguments"])
    except (KeyError, TypeError, ValueError, RecursionError):
        return call  # models do write broken arguments, and those stay text
    return {**call, "arguments": arguments} if isinstance(arguments, dict) else call
