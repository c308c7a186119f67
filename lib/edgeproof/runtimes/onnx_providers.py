"""Give a session the execution provider that was asked for, or refuse."""

from typing import Any

from edgeproof.errors import StepError
from edgeproof.runner import CPU_PROVIDER, RunOptions


def attach_provider(
    ort: Any, settings: Any, options: RunOptions
) -> tuple[list[str] | None, dict[str, Any]]:
    """Return the session's `providers` argument, and facts that name the provider in profiles."""
    available = ort.get_available_providers()
    wanted = options.provider.lower().removesuffix("executionprovider")
    for name in available:
        if name.lower().removesuffix("executionprovider") == wanted:
            return list(dict.fromkeys([name, CPU_PROVIDER])), {"provider": name}
    # ONNX Runtime itself would only warn, and run on the CPU.
    raise StepError(
        f"this onnxruntime has no provider {options.provider} (found: {', '.join(available)}). "
        "Install the build that has it"
    )
