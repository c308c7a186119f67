"""The VitisAI branches, against a record of the calls: no NPU is at hand."""

import os
from types import SimpleNamespace
from unittest.mock import ANY, Mock, call

import pytest

from edgeproof.backends.onnx.providers import attach_provider, find_plugin
from edgeproof.backends.options import RunOptions
from edgeproof.errors import StepError
from support.heads import CPU


def device(provider, kind):
    hardware = SimpleNamespace(type=SimpleNamespace(name=kind), vendor="AMD", metadata={})
    return SimpleNamespace(ep_name=provider, device=hardware, ep_metadata={})


def runtime(*devices, built_in=()):
    ort = Mock(__version__="1.30.0")
    ort.get_available_providers.return_value = [*built_in, CPU]
    ort.get_ep_devices.return_value = [device(CPU, "CPU"), *devices]
    return ort


@pytest.fixture(autouse=True)
def childs_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))


@pytest.fixture
def package(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.environ["PATH"])
    folder = tmp_path.resolve() / "VitisAI.Framework_1.8.63.0_x64" / "ExecutionProvider"
    folder.mkdir(parents=True)
    for name in ("onnxruntime_providers_ryzenai.dll", "onnxruntime_vitisai_ep.dll"):
        (folder / name).touch()
    return folder


def test_the_plugin_is_registered_and_given_only_its_npu(package):
    npu = device("vitisai", "NPU")
    ort = runtime(device("vitisai", "CPU"), device("other", "NPU"), npu)

    providers, facts = attach_provider(ort, ort.settings, RunOptions(1, "VitisAI", str(package)))

    library = str(package / "onnxruntime_vitisai_ep.dll")
    assert ort.mock_calls[1:] == [
        call.register_execution_provider_library("vitisai", library),
        call.get_ep_devices(),
        call.settings.add_provider_for_devices([npu], ANY),
    ]
    assert os.environ["PATH"].startswith(str(package))
    assert (providers, facts["provider"], facts["provider_version"]) == (
        None,
        "vitisai",
        "1.8.63.0",
    )


def test_a_plugin_with_no_npu_is_refused(package):
    ort = runtime(device("vitisai", "CPU"))
    with pytest.raises(StepError, match="no NPU device.*driver"):
        attach_provider(ort, Mock(), RunOptions(1, "vitisai", str(package)))


def test_the_library_that_takes_no_nodes_is_never_picked(package):
    assert find_plugin("npu", str(package.parent)) == package / "onnxruntime_vitisai_ep.dll"
    (package / "onnxruntime_vitisai_ep.dll").unlink()
    with pytest.raises(StepError, match="NPU_EP_DIR"):
        find_plugin("vitisai", str(package))


def test_amds_own_wheel_needs_no_plugin():
    ort = runtime(built_in=["VitisAIExecutionProvider"])
    providers, _ = attach_provider(
        ort, Mock(), RunOptions(1, "vitisai", provider_options={"target": "X1"})
    )
    (name, options), cpu = providers
    assert (name, cpu, options["target"]) == ("VitisAIExecutionProvider", CPU, "X1")
    ort.register_execution_provider_library.assert_not_called()


@pytest.mark.parametrize(
    "options", [RunOptions(1, CPU, "folder"), RunOptions(1, "vitisai", "folder", "CPU")]
)
def test_options_that_would_put_the_cpu_in_an_accelerators_place_are_refused(options):
    with pytest.raises(StepError, match="--provider|--device-type"):
        attach_provider(runtime(), Mock(), options)
