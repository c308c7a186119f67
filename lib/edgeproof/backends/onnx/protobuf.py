"""Walk a protobuf message in place, so that its large fields are never copied."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

Message = dict[int, list[Any]]  # field number -> integers, or byte ranges of the file
MALFORMED = (ValueError, LookupError, TypeError, AttributeError)


class ProtobufReader:
    def __init__(self, data: Any) -> None:
        self.data = data

    def varint(self, at: int) -> tuple[int, int]:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[at]
            at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value, at
        raise ValueError("a number is too long")

    def fields(self, span: range) -> Iterator[tuple[int, Any, range]]:
        """Each field's number, its integer or its content's range or None, and its own range."""
        at = span.start
        while (start := at) < span.stop:
            tag, at = self.varint(at)
            value: Any = None
            if tag & 7 == 0:
                value, at = self.varint(at)
            elif tag & 7 == 2:
                size, at = self.varint(at)
                value, at = range(at, at + size), at + size
            else:
                at += {1: 8, 5: 4}[tag & 7]
            yield tag >> 3, value, range(start, at)
        if at != span.stop:
            raise ValueError("a field runs past the end")

    def message(self, span: range) -> Message:
        fields: Message = defaultdict(list)
        for number, value, _ in self.fields(span):
            if value is not None:
                fields[number].append(value)
        return fields

    def messages(self, *groups: list[range]) -> Iterator[Message]:
        return (self.message(span) for group in groups for span in group)

    def text(self, spans: list[range]) -> str:
        return self.data[spans[-1].start : spans[-1].stop].decode() if spans else ""

    def integers(self, items: list[int | range]) -> Iterator[int]:
        for item in items:
            if isinstance(item, int):
                yield item
                continue
            at = item.start
            while at < item.stop:
                value, at = self.varint(at)
                yield value
