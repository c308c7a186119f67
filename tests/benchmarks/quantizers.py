"""Other people's quantizers, each at its defaults: `quantizers.py TOOL FLOAT CALIBRATION TARGET`.

It runs in the tool's own environment, and so imports nothing of ours.
"""

import sys

import numpy as np


def reader_of(feeds):
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        def __init__(self):
            self.rewind()

        def rewind(self):
            self._feeds = iter(feeds)

        def get_next(self):
            return next(self._feeds, None)

    return Reader()


def with_onnxruntime(source, feeds, target):
    from onnxruntime.quantization import quant_pre_process, quantize_static

    quant_pre_process(source, target, skip_symbolic_shape=True)
    quantize_static(target, target, reader_of(feeds))


def with_nncf(source, feeds, target):
    sys.modules["openvino_telemetry"] = None  # NNCF then uses a stub
    import nncf
    import onnx

    kind = nncf.ModelType.TRANSFORMER if "input_ids" in feeds[0] else None
    onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(feeds), model_type=kind), target)


def with_quark(source, feeds, target):
    """XINT8 is the configuration that AMD gives for its NPU."""
    from quark.onnx import ModelQuantizer, QConfig

    quantizer = ModelQuantizer(QConfig.get_default_config("XINT8"))
    quantizer.quantize_model(source, target, reader_of(feeds))


def with_aimet(source, feeds, target):
    import onnx
    from aimet_onnx import QuantizationSimModel

    simulation = QuantizationSimModel(onnx.load(source))
    simulation.compute_encodings(feeds)
    onnx.save(simulation.to_onnx_qdq(), target)


def with_ai_edge_quantizer(source, feeds, target):
    from ai_edge_quantizer import quantizer, recipe

    # litert-torch takes token ids in 32 bits.
    feeds = [{n: x.astype(f"{x.dtype.kind}4") for n, x in feed.items()} for feed in feeds]
    job = quantizer.Quantizer(source, recipe.static_wi8_ai8())
    with open(target, "wb") as stream:
        stream.write(job.quantize(job.calibrate({"serving_default": feeds})).quantized_model)


def with_pt2e(source, feeds, target):
    """Its source is an exported program, and litert-torch converts what it makes."""
    import litert_torch
    import torch
    from litert_torch.quantize import pt2e_quantizer
    from litert_torch.quantize.quant_config import QuantConfig
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    feeds = [{name: torch.from_numpy(x) for name, x in feed.items()} for feed in feeds]
    config = pt2e_quantizer.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = pt2e_quantizer.PT2EQuantizer().set_global(config)
    observed = prepare_pt2e(torch.export.load(source).module(), quantizer)
    for feed in feeds:
        observed(**feed)
    quantized, how = (
        convert_pt2e(observed, fold_quantize=False),
        QuantConfig(pt2e_quantizer=quantizer),
    )
    litert_torch.convert(quantized, sample_kwargs=feeds[0], quant_config=how).export(target)


if __name__ == "__main__":
    tool, source, calibration, target = sys.argv[1:]
    stacked = dict(np.load(calibration))
    samples = [
        dict(zip(stacked, sample, strict=True)) for sample in zip(*stacked.values(), strict=True)
    ]
    globals()[f"with_{tool.replace('-', '_')}"](source, samples, target)
