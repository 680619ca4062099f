"""The files of `make bench-precision`. `python -m benchmarks.precision_models NAME...` writes them.

Each model has float32.onnx, int8.onnx, calibration.npz, sample.npz and unseen.npz.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx

from benchmarks import pretrained, real_inputs
from benchmarks.paths import RESULTS_DIR, ROOT
from benchmarks.real_inputs import Samples, feeds_of

LISTED = ("resnet18", "resnet50", "mobilenet_v2", "minilm", "distilbert", "vit")
OUTSIDE = ("densenet121", "mobilenet_v1", "dinov2", "vit_static")
_TRANSFORMERS = ("distilbert", "vit", "dinov2", "whisper")
_CALIBRATING, _UNSEEN = 32, 16
# Only DenseNet has these. With either of them quantised, OpenVINO 2026.5 crashes on its file.
_LEFT_IN_FLOAT = ("BatchNormalization", "Concat")


def _folder(name: str) -> Path:
    return RESULTS_DIR / "work" / f"precision-{name}"


def folder_of(name: str) -> Path:
    """The model's files, written by another process so that torch stays out of this one."""
    if not (_folder(name) / "sample.npz").exists():
        subprocess.run([sys.executable, "-m", __name__, name], check=True, cwd=ROOT)
    return _folder(name)


def _samples(name: str, *, unseen: bool) -> Samples:
    count = _UNSEEN if unseen else _CALIBRATING
    if name == "whisper":  # No recordings are at hand, so it is measured only in float32.
        random = np.random.default_rng(unseen)
        return {"input_features": random.standard_normal((count, 1, 80, 3000), np.float32)}
    if name in ("minilm", "distilbert"):
        tokens = real_inputs.passages(pretrained.CASES[name][0], count, unseen=unseen)
        if name == "distilbert":
            del tokens["token_type_ids"]
        return tokens
    scaling = real_inputs.CENTRED if name == "vit" else real_inputs.IMAGENET
    port = "pixel_values" if name in _TRANSFORMERS else "x"
    return real_inputs.photographs(port, count, unseen=unseen, scaling=scaling)


def _mobilenet_order(name: str) -> tuple[object, ...]:
    """Sorts the tensors of timm's MobileNet v2 as the model runs them."""
    *block, layer, tensor = name.split(".")
    layers = ["conv_stem", "bn1", "conv_head", "bn2", "classifier"]
    if block == ["blocks", "0", "0"]:
        layers = ["conv_dw", "bn1", "conv_pw", "bn2"]
    elif block:
        layers = ["conv_pw", "bn1", "conv_dw", "bn2", "conv_pwl", "bn3"]
    place = block or ["a stem" if layer in layers[:2] else "head"]
    return place, layers.index(layer), pretrained.TENSORS.index(tensor)


def _module(name: str, calibration: Samples) -> Any:
    import torch
    import transformers

    from benchmarks import models

    if name in pretrained.CASES:
        return pretrained.source(name)
    if name == "resnet18":
        return models.resnet18_pretrained()[0]
    if name == "mobilenet_v2":
        checkpoint = "timm/mobilenetv2_100.ra_in1k"
        return pretrained.with_weights(models.mobilenet_v2()[0], checkpoint, _mobilenet_order)
    if name == "dinov2":
        return transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    # The rest have seeded weights, and batch norms that are fitted to the photographs.
    torch.manual_seed(0)
    model = models.MODELS[name]()[0]
    torch.optim.swa_utils.update_bn(torch.from_numpy(calibration["x"][:, 0]).split(8), model)
    return model.eval()


def _export(module: Any, feed: dict[str, Any], path: Path) -> None:
    import torch

    tensors = tuple(map(torch.from_numpy, feed.values()))
    torch.onnx.export(
        module, tensors, path, input_names=list(feed), external_data=False, verbose=False
    )


def quantise(
    source: Path, target: Path, calibration: Samples | None, only: list[str] | None = None
) -> None:
    """As ONNX Runtime's manual advises: static for a CNN, and dynamic without `calibration`.

    A static file may have `only` some operators quantised.
    """
    from onnxruntime import quantization

    settings: dict[str, Any] = {"per_channel": True, "weight_type": quantization.QuantType.QInt8}
    with tempfile.TemporaryDirectory() as scratch:
        ready = Path(scratch) / "ready.onnx"
        # The optimiser would wrap a transformer's products in reshapes, which hinder the peers.
        quantization.quant_pre_process(
            source,
            ready,
            skip_symbolic_shape=True,
            skip_optimization=calibration is None or bool(only),
        )
        model = onnx.load(ready)
        del model.graph.value_info[:]  # The quantiser transposes weights, but not their shapes.
        if calibration is None:
            quantization.quantize_dynamic(model, target, ["MatMul"], **settings)
        else:
            feeds = iter(feeds_of(calibration))
            reader = SimpleNamespace(get_next=lambda: next(feeds, None))
            settings["activation_type"] = quantization.QuantType.QUInt8
            settings["op_types_to_quantize"] = only
            floats = [node.name for node in model.graph.node if node.op_type in _LEFT_IN_FLOAT]
            quantization.quantize_static(model, target, reader, nodes_to_exclude=floats, **settings)


def prepare(name: str) -> None:
    from huggingface_hub import hf_hub_download

    folder = _folder(name)
    folder.mkdir(parents=True, exist_ok=True)
    if name == "vit_static":  # OpenVINO is far better on such a file than on a dynamic one.
        source = folder_of("vit")
        calibration = dict(np.load(source / "calibration.npz"))
        quantise(source / "float32.onnx", folder / "int8.onnx", calibration, ["MatMul"])
        for file in ("float32.onnx", "calibration.npz", "unseen.npz", "sample.npz"):
            shutil.copyfile(source / file, folder / file)
        return
    calibration = _samples(name, unseen=False)
    sample = feeds_of(calibration)[0]
    floats, integers = folder / "float32.onnx", folder / "int8.onnx"
    if name == "minilm":
        for file, path in (("model", floats), ("model_quantized", integers)):
            shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), path)
    else:
        _export(_module(name, calibration), sample, floats)
        quantise(floats, integers, None if name in _TRANSFORMERS else calibration)
    np.savez(folder / "calibration.npz", **calibration)
    np.savez(folder / "unseen.npz", **_samples(name, unseen=True))
    np.savez(folder / "sample.npz", **sample)  # Last, since it marks the folder as complete.


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        prepare(wanted)
