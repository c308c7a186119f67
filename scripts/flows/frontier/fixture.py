"""One cell and role as Frontier replays it: the trace, the expected hits and the flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from edgeproof.storage import strict_json
from edgeproof.storage.files import sha256_file
from flows.frontier import BLOCK_TOKENS, ROLES
from flows.frontier.blocks import Keys, PrefixTrie, hit_blocks
from flows.frontier.inputs import Cell
from flows.frontier.selection import COMPANION_TP, MAX_INPUT_LENGTH, Request

FRONTIER_COMMIT = "a4b22df8211864bf229258ecdfbe680f048f2d77"
CSV_HEADER = "arrived_at,num_prefill_tokens,num_decode_tokens,session_id,block_hash_ids\n"
USABLE_SHARE = 0.99  # of the KV blocks
_SCHEDULER = "--vllm_v1_scheduler_config_"
CONSTANT_ARGS = (
    *("--simulation_mode", "online"),
    *("--sys_arch", "co-location"),
    *("--cc_backend_config_type", "analytical"),
    *("--cluster_config_num_replicas", "1"),
    *("--replica_scheduler_config_type", "vllm_v1"),
    *("--request_generator_config_type", "trace_replay"),
    "--no-metrics_config_store_plots",
    "--no-metrics_config_enable_chrome_trace",
    f"{_SCHEDULER}enable_prefix_caching",
    f"{_SCHEDULER}enable_chunked_prefill",
    *(f"{_SCHEDULER}max_tokens_in_batch", str(MAX_INPUT_LENGTH)),
    *(f"{_SCHEDULER}block_size", str(BLOCK_TOKENS)),
    *(f"{_SCHEDULER}num_blocks_mode", "explicit"),
)


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def files_of(fixture_id: str) -> dict[str, str]:
    """A fixture's files, relative to --output, under the public manifest's names for them."""
    return {
        "fixture_manifest": f"fixtures/{fixture_id}/fixture_manifest.json",
        "frontier_csv": f"fixtures/{fixture_id}/frontier.csv",
        "sidecar": f"fixtures/{fixture_id}/sidecar.jsonl",
        "config": f"configs/{fixture_id}.json",
    }


@dataclass(frozen=True)
class Simulator:
    model: str
    device: str
    scales: dict[int, float] | None  # by tp

    @property
    def mode(self) -> str:
        return "frozen-calibrated" if self.scales else "uncalibrated"

    def scale(self, tp: int) -> float:
        return self.scales[tp] if self.scales else 1.0


@dataclass(frozen=True)
class Fixture:
    cell: Cell
    num_blocks: int
    role: str
    requests: Sequence[Request]

    @property
    def id(self) -> str:
        return f"fidelity_p1_{self.cell.name}_{self.role}"

    @property
    def max_total_tokens(self) -> int:
        return max((r.input_length + r.output_length for r in self.requests), default=0)

    def holds(self, blocks: int) -> bool:
        return blocks <= USABLE_SHARE * self.num_blocks

    def write(
        self, folder: Path, keys: dict[int, Keys], simulator: Simulator, recorded: dict[str, Any]
    ) -> dict[str, Any]:
        """Write the four files, and return the fixture manifest, which includes `recorded`."""
        names = files_of(self.id)
        trace, sidecar = folder / names["frontier_csv"], folder / names["sidecar"]
        trace.parent.mkdir(parents=True)
        distinct, hits = write_tables(self.requests, keys, trace, sidecar)
        needed = sum(blocks_for(r.input_length + r.output_length) for r in self.requests) - hits
        manifest = {
            "fixture_id": self.id,
            "cell": self._describe_cell(),
            "probe": {
                "probe_index": ROLES.index(self.role),
                "sampling_u": self.cell.anchors[self.role],
            },
            "frontier_csv": {"path": names["frontier_csv"], "sha256": sha256_file(trace)},
            "sidecar_jsonl": {"path": names["sidecar"], "sha256": sha256_file(sidecar)},
            "requests": len(self.requests),
            "distinct_blocks": distinct,
            "expected_hit_blocks": hits,
            "blocks_needed": needed,
            "oracle_exact": self.holds(needed),
            "max_total_tokens": self.max_total_tokens,
            **recorded,
        }
        strict_json.write(folder / names["fixture_manifest"], manifest, sort_keys=True)
        strict_json.write(folder / names["config"], self._config(simulator), sort_keys=True)
        return manifest

    def _describe_cell(self) -> dict[str, Any]:
        return {
            "cell_id": self.cell.name,
            "tensor_parallel_size": self.cell.tp,
            "max_num_seqs": self.cell.mns,
            "store_role": "companion" if self.cell.tp == COMPANION_TP else "primary",
            "kv_capacity": {"block_size_tokens": BLOCK_TOKENS, "num_blocks": self.num_blocks},
        }

    def _config(self, simulator: Simulator) -> dict[str, Any]:
        settings = {
            "--replica_config_attn_tensor_parallel_size": self.cell.tp,
            f"{_SCHEDULER}batch_size_cap": self.cell.mns,
            f"{_SCHEDULER}num_blocks": self.num_blocks,
            "--replica_config_model_name": simulator.model,
            "--replica_config_device": simulator.device,
            # Frontier's default is 4096, and it cuts longer prompts without a word.
            "--trace_request_generator_config_max_tokens": self.max_total_tokens,
        }
        return {
            "mode": simulator.mode,
            "cell": self._describe_cell(),
            "fixture_ids": [self.id],
            "calibration": {
                "a_tp": simulator.scale(self.cell.tp),
                "source": "file" if simulator.scales else "default",
            },
            "frontier": {
                "commit": FRONTIER_COMMIT,
                "args": [*CONSTANT_ARGS, *map(str, chain(*settings.items()))],
            },
        }


def write_tables(
    requests: Sequence[Request], keys: dict[int, Keys], trace: Path, sidecar: Path
) -> tuple[int, int]:
    """Returns the number of distinct blocks, and of expected hits."""
    trie, total_hits = PrefixTrie(), 0
    sessions: dict[str, int] = {}
    with trace.open("wb") as rows, sidecar.open("wb") as notes:
        rows.write(CSV_HEADER.encode())
        for index, request in enumerate(requests):
            length = request.input_length
            if len(keys.get(request.row_index, ())):
                ids, seen = trie.add(keys[request.row_index])
            else:
                ids, seen = [trie.add_unshared(length // BLOCK_TOKENS)], 0
            hits = hit_blocks(seen, length)
            total_hits += hits
            session = sessions.setdefault(request.session, len(sessions))
            listed = "|".join(map(str, chain(*ids)))
            line = f"{request.arrival},{length},{request.output_length},{session},[{listed}]\n"
            rows.write(line.encode())
            notes.write(
                b'{"expected_hit_blocks": %d, "request_index": %d, "row_index": %d}\n'
                % (hits, index, request.row_index)
            )
    return trie.size, total_hits
