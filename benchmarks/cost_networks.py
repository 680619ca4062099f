"""Writes the ONNX files of `make bench-cost`: `python -m benchmarks.cost_networks NAME...`.

The transformers have their published weights, and the CNNs seeded ones.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.cost_models import MODELS, TOKENS, VOCABULARY
from benchmarks.models import IMAGE
from benchmarks.precision_models import quantise

_DINOV2_PIXELS, _WHISPER_FRAMES, _CALIBRATING = 140, 400, 8


class FirstOutput(nn.Module):
    """Leaves a model of `transformers` only its hidden states or its logits."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*inputs)[0]


class Fire(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.squeeze = nn.Conv2d(inputs, width, 1)
        self.expand = nn.ModuleList(nn.Conv2d(width, 4 * width, n, padding=n // 2) for n in (1, 3))

    def forward(self, x: Tensor) -> Tensor:
        squeezed = torch.relu(self.squeeze(x))
        return torch.cat([torch.relu(layer(squeezed)) for layer in self.expand], 1)


def _export(model: nn.Module, inputs: dict[str, Tensor], path: Path, **options: Any) -> None:
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            external_data=False,
            verbose=False,
            **options,
        )


def dinov2(path: Path) -> None:
    """DINOv2-small on 10 by 10 patches, with its position embeddings resized beforehand."""
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    embeddings, side = model.embeddings, _DINOV2_PIXELS
    tokens = torch.zeros(1, 1 + (side // model.config.patch_size) ** 2, model.config.hidden_size)
    positions = embeddings.interpolate_pos_encoding(tokens, side, side).detach()
    embeddings.position_embeddings = nn.Parameter(positions)
    _export(FirstOutput(model), {"x": torch.randn(1, 3, side, side)}, path)


def whisper(path: Path) -> None:
    """Whisper-tiny's encoder, on a clip of 4 seconds."""
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    count = encoder.config.max_source_positions = _WHISPER_FRAMES // 2
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:count])
    clip = torch.randn(1, encoder.config.num_mel_bins, _WHISPER_FRAMES)
    _export(FirstOutput(encoder), {"x": clip}, path)


def convnext(path: Path) -> None:
    """ConvNeXt-atto. Its layers are scaled as after training, so that each shows in the output."""
    config = transformers.ConvNextConfig(
        depths=[2, 2, 6, 2],
        hidden_sizes=[40, 80, 160, 320],
        layer_scale_init_value=0.5,
        initializer_range=0.1,
        num_labels=1000,
    )
    model = transformers.ConvNextForImageClassification(config)
    for name, values in model.named_parameters():
        if name.endswith("bias"):  # The exporter would drop a bias of zeros.
            nn.init.normal_(values, std=0.1)
    _export(FirstOutput(model), {"x": torch.randn(IMAGE)}, path)


def squeezenet(path: Path) -> None:
    """SqueezeNet 1.1."""
    model, previous = nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.ReLU()), 64
    for widths in ((16, 16), (32, 32), (48, 48, 64, 64)):
        model.append(nn.MaxPool2d(3, 2))
        for width in widths:
            model.append(Fire(previous, width))
            previous = 8 * width
    model.extend([nn.Conv2d(previous, 1000, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()])
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    _export(model, {"x": torch.randn(IMAGE)}, path)


def regnet_int8(path: Path) -> None:
    """RegNetX-800MF, quantised statically by ONNX Runtime."""
    config = transformers.RegNetConfig(
        depths=[1, 3, 7, 5],
        hidden_sizes=[64, 128, 288, 672],
        groups_width=16,
        layer_type="x",
        num_labels=1000,
    )
    model = FirstOutput(transformers.RegNetForImageClassification(config))
    images = torch.randn(_CALIBRATING, *IMAGE)
    torch.optim.swa_utils.update_bn([images[:, 0]], model)
    with tempfile.TemporaryDirectory() as scratch:
        _export(model, {"x": images[0]}, floats := Path(scratch, "float32.onnx"))
        quantise(floats, path, {"x": np.asarray(images)})


def t5(path: Path) -> None:
    """T5-small's encoder for any number of tokens. Most of its vocabulary is cut, to save space."""
    model = transformers.T5EncoderModel.from_pretrained("google-t5/t5-small")
    model.resize_token_embeddings(VOCABULARY)
    inputs = {name: torch.ones(1, 9, dtype=torch.int64) for name in ("ids", "mask")}
    axes = {name: {1: TOKENS} for name in (*inputs, "states")}
    options = {"output_names": ["states"], "dynamic_axes": axes, "opset_version": 18}
    _export(FirstOutput(model), inputs, path, dynamo=False, **options)


WRITERS: dict[str, Callable[[Path], None]] = {
    write.__name__: write for write in (dinov2, whisper, convnext, squeezenet, regnet_int8, t5)
}

if __name__ == "__main__":
    for wanted in (model for model in MODELS if model.name in sys.argv[1:]):
        torch.manual_seed(0)
        wanted.path.parent.mkdir(parents=True, exist_ok=True)
        WRITERS[wanted.name](partial := wanted.path.with_suffix(".partial"))
        partial.replace(wanted.path)
