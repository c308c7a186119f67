"""Qwen3.5's gated delta layer from matrix products and constants, which LiteRT can lower.

Per head, with state S, decay a = exp(g) and strength b:
    S <- a S;  S <- S + k' b (v - k S);  out = q S
Within a chunk, the corrections u = b (v - k S) solve (I + A) U = b (V - decayed K S), where A
holds the decayed products of each key with the keys before it. The state crosses every token
of the sequence, so records cannot share one.
"""

from typing import Any

import torch

CHUNK = 64


def _unit_length(vectors: Any) -> Any:
    return vectors * torch.rsqrt((vectors * vectors).sum(-1, keepdim=True) + 1e-6)


def _softplus(values: Any) -> Any:
    small = torch.exp(-values.abs())
    rounded = 1 + small  # there is no log1p, so what this sum loses is added back
    return torch.relu(values) + torch.log(rounded) + (small - (rounded - 1)) / rounded


class DeltaNet(torch.nn.Module):
    def __init__(self, original: Any) -> None:
        super().__init__()
        self.original = original
        self.register_buffer("taps", original.conv1d.weight[:, 0].T.contiguous())
        self.register_buffer("rate", -original.A_log.exp())
        place = torch.arange(CHUNK)
        row, column = place[:, None], place[None]
        self.register_buffer("identity", (row == column).float())
        self.register_buffer("lower", (row >= column).float())
        # For each block size, the lower-left blocks that join two such blocks on the diagonal.
        sizes = [1 << level for level in range(CHUNK.bit_length() - 1)]
        joints = [(row // n % 2 == 1) & (row // n == column // n + 1) for n in sizes]
        self.joints = [joint.float() for joint in joints]

    def forward(self, hidden_states: Any, **_: Any) -> Any:
        layer, length = self.original, hidden_states.shape[1]
        mixed = torch.nn.functional.silu(self._convolved(layer.in_proj_qkv(hidden_states)))
        query, key, value = mixed[0].split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
        query, key = (self._key_heads(x) for x in (query, key))
        value = value.reshape(length, layer.num_v_heads, -1)
        strength = layer.in_proj_b(hidden_states)[0].sigmoid()
        log_decay = self.rate * _softplus(layer.in_proj_a(hidden_states)[0] + layer.dt_bias)

        parts = (
            query * layer.head_k_dim**-0.5,
            key,
            value,
            strength[..., None],
            log_decay[..., None],
        )
        output = self._recur(*(self._chunked(part) for part in parts))[:, :length].transpose(0, 1)
        gate = layer.in_proj_z(hidden_states).reshape(output.shape)
        return layer.out_proj(layer.norm(output, gate).reshape(1, length, -1))

    def _convolved(self, values: Any) -> Any:
        length = values.shape[1]
        padded = torch.nn.functional.pad(values, (0, 0, len(self.taps) - 1, 0))
        terms = [padded[:, n : n + length] * tap for n, tap in enumerate(self.taps)]
        return sum(terms[1:], terms[0])

    def _key_heads(self, values: Any) -> Any:
        layer = self.original
        heads = _unit_length(values.reshape(len(values), layer.num_k_heads, -1))
        copies = [heads] * (layer.num_v_heads // layer.num_k_heads)
        return torch.cat(copies, -1).reshape(len(values), layer.num_v_heads, -1)

    def _chunked(self, values: Any) -> Any:
        """[token, head, n] to [head, chunk, token, n]."""
        heads = values.transpose(0, 1)
        if short := -len(values) % CHUNK:
            heads = torch.nn.functional.pad(heads, (0, 0, 0, short))
        return heads.reshape(len(heads), -1, CHUNK, heads.shape[-1])

    def _recur(self, query: Any, key: Any, value: Any, strength: Any, log_decay: Any) -> Any:
        so_far = log_decay.transpose(2, 3) * self.lower
        total = so_far.sum(-1, keepdim=True)
        # Summed span by span: a difference of two totals would lose digits.
        between = torch.exp(so_far @ (self.lower - self.identity)) * self.lower
        keys = key.transpose(2, 3)
        system = (key * strength) @ keys * between
        # The inverse of I + A by doubling blocks. A power series in A would lose digits.
        inverse = self.identity - system * self.joints[0]
        for joint in self.joints[1:]:
            inverse = inverse - inverse @ (system * joint) @ inverse
        from_values = inverse @ (value * strength)
        from_state = inverse @ (key * (strength * total.exp()))
        attention, reading = query @ keys * between, query * total.exp()
        writing, kept = keys * between[:, :, -1:], total[:, :, -1:].exp()

        outputs, state = [attention[:, 0] @ from_values[:, 0]], writing[:, 0] @ from_values[:, 0]
        for n in range(1, query.shape[1]):
            corrections = from_values[:, n] - from_state[:, n] @ state
            outputs.append(reading[:, n] @ state + attention[:, n] @ corrections)
            state = state * kept[:, n] + writing[:, n] @ corrections
        return torch.cat(outputs, 1)
