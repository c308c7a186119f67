"""A trace in any format, from its bytes to its tables. The first byte picks the format."""

import tempfile
from pathlib import Path

from flows.frontier import ROLES, bands, chat
from flows.frontier.fixture import write_tables
from flows.frontier.formats import FORMATS
from flows.frontier.prompts import Prompts, reduce_rows
from flows.frontier.scan import scan
from flows.frontier.selection import Band, evidence
from flows.frontier.tokens import Encoder

SEEDS = [
    b'\0{"timestamp": 1.5, "output_length": 2, "id": "a", "prompt_token_ids": [%s]}\n'
    % b",".join([b"7"] * 20),
    b'\0{"timestamp": 0, "input_length": 33, "output_length": 2, "sampling_u": 1, '
    b'"session_id": 4, "hash_ids": [1, "b"], "hash_block_tokens": 32}\n',
    b'\0{"timestamp": 0, "output_length": 2, "tools": [{}], "messages": [{"role": "user", '
    b'"content": [{"type": "text", "text": "a"}]}]}\n{"timestamp": 1, "output_length": 1, '
    b'"prompt": "b"}',
    b'\1{"timestamp": 5, "input_length": 600, "output_length": 2, "hash_ids": [0, 1]}\n',
    b"\2TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 18:15:46.6805900,374,44\r\n",
    b'\3{"chat_id": 2, "parent_chat_id": 1, "timestamp": 5, "input_length": 17, '
    b'"output_length": 2, "hash_ids": [0, 1]}\n',
    b'\4{"traj": [{"role": "user", "content": "a"}, {"role": "assistant", "content": null, '
    b'"tool_calls": [{"function": {"name": "f", "arguments": "{\\"a\\": 1}"}}]}]}\n',
]


class CharacterEncoder(Encoder):
    """One token a character, so that the fuzzer's time goes to our parsers."""

    def count(self, text, row):
        return len(text)

    def _encode(self, rows):
        return [self._reference(row) for row in rows]

    def _reference(self, row):
        text = (
            (chat.renderable(row), chat.tools(row)) if row.has("messages") else row.fields["prompt"]
        )
        return ascii(text).encode("utf-32-le")


def one_input(data: bytes) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "trace").write_bytes(data[1:])
        format = FORMATS[data[0] % len(FORMATS) if data else 0]
        encoder = CharacterEncoder(None, folder / "log")
        bands.cut_bands(
            bands.Window(folder / "trace", format, bands.DEFAULT_BANDS), folder, encoder
        )
        public = folder / "public"
        public.mkdir()
        for role in ROLES:
            band = bands.band_file(folder, role)
            requests = Band.read(band).retained
            evidence(requests)
            reduce_rows(band, {r.row_index for r in requests}, encoder, folder / "keys")
            keys = Prompts.read(folder / "keys").keys
            write_tables(requests, keys, public / "frontier.csv", public / "sidecar.jsonl")
            assert scan(public, [], [], []) == []
