"""How large a decoder is, from its config alone, and how much of one is held at a time."""

from dataclasses import dataclass

from edgeproof.storage import strict_json
from flows.sources.families import Config

RESIDENT_BYTES = 1 << 30  # a model up to this size in fp32 stays in memory while it is recorded
BATCH_BYTES = 256 << 20  # of the records that pass through a layer together
HEAD_BLOCK_BYTES = 128 << 20


def longest_recorded(length: int) -> int:
    return max(2 * length, 512)


@dataclass(frozen=True)
class Sizes:
    width: int
    inner: int
    heads: int
    head_width: int
    vocabulary: int
    layers: list[list[int]]  # the number of values in each matrix of each layer
    recurrent_layers: int

    @classmethod
    def of(cls, config: Config) -> "Sizes":
        def get(key: str, default: int | None = None) -> int:
            if default is not None and config.values.get(key) is None:
                return default
            return strict_json.field(config.values, key, int, config.path)

        width, inner, count = map(get, ("hidden_size", "intermediate_size", "num_hidden_layers"))
        heads = max(get("num_attention_heads", 1), 1)
        head_width = get("head_dim", width // heads)
        queries, keys = heads * head_width, get("num_key_value_heads", heads) * head_width
        attention, recurrent = [queries, keys, keys, queries], []
        kinds: list[str] = []
        if "linear_num_value_heads" in config.values:  # Qwen3.5, whose queries also bring a gate
            attention[0] *= 2
            values = get("linear_num_value_heads") * get("linear_value_head_dim", 128)
            mixed = 2 * get("linear_num_key_heads", 16) * get("linear_key_head_dim", 128) + values
            recurrent = [mixed, values, values]
            usual = ["linear_attention" if (n + 1) % 4 else "" for n in range(min(count, 4096))]
            kinds = config.values.get("layer_types") or usual
        linear = kinds.count("linear_attention")
        mixers = [recurrent] * linear + [attention] * min(count - linear, 4096)
        layers = [[width * rows for rows in (*mixer, inner, inner, inner)] for mixer in mixers]
        return cls(width, inner, heads, head_width, get("vocab_size", 0), layers or [[0]], linear)

    @property
    def weights(self) -> int:
        return sum(map(sum, self.layers))
