"""The six models of `make bench-cost`. No kernel, threshold or network was developed on them."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from benchmarks.paths import MODELS_DIR, ROOT

TOKENS, VOCABULARY = "tokens", 8192
Feed = dict[str, Any]


@dataclass(frozen=True)
class Model:
    """An ONNX file to tune.

    One with `most_tokens` takes any number of tokens up to that, and is timed at `timed_tokens`.
    """

    path: Path
    int8: bool = False
    most_tokens: int = 0
    timed_tokens: tuple[int, ...] = (1,)

    @property
    def name(self) -> str:
        return self.path.stem

    @property
    def suits_release(self) -> bool:
        """Release 0.1.0 takes only float32 at fixed sizes."""
        return not (self.int8 or self.most_tokens)

    @property
    def token_range(self) -> str:
        return f"1..{self.most_tokens}"

    @property
    def flags(self) -> list[str]:
        return [f"--dim={TOKENS}={self.token_range}"] if self.most_tokens else []

    @property
    def weights(self) -> list[float]:
        """Each timed size's weight in the mean. As in a job, each size brings as many tokens."""
        total = sum(1 / count for count in self.timed_tokens)
        return [1 / count / total for count in self.timed_tokens]

    def write_if_missing(self) -> None:
        """In another process, so that torch stays out of this one."""
        if not self.path.exists():
            command = [sys.executable, "-m", "benchmarks.cost_networks", self.name]
            subprocess.run(command, check=True, cwd=ROOT, stdout=sys.stderr)

    def feeds(self, session: onnxruntime.InferenceSession) -> list[Feed]:
        """Inputs that tuning never saw, for each timed size."""
        random = np.random.default_rng(2026)

        def values(port: Any, tokens: int) -> Any:
            shape = [tokens if size == TOKENS else size for size in port.shape]
            if port.name == "ids":
                return random.integers(VOCABULARY, size=shape)
            if port.name == "mask":
                return np.ones(shape, np.int64)
            return random.standard_normal(shape, np.float32)

        ports = session.get_inputs()
        return [{port.name: values(port, count) for port in ports} for count in self.timed_tokens]


_FOLDER = MODELS_DIR / "cost"
MODELS = (
    Model(_FOLDER / "squeezenet.onnx"),
    Model(_FOLDER / "convnext.onnx"),
    Model(_FOLDER / "whisper.onnx"),
    Model(_FOLDER / "dinov2.onnx"),
    Model(_FOLDER / "regnet_int8.onnx", int8=True),
    Model(_FOLDER / "t5.onnx", most_tokens=256, timed_tokens=(3, 16, 84)),
)
