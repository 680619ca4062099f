"""Tunes all-MiniLM-L6-v2 as it is published, then searches a few sentences with it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from trimfleet.runtime import load

REPOSITORY, TOKENS = "Xenova/all-MiniLM-L6-v2", 32
QUESTION = "How can I make my neural network answer sooner?"
SENTENCES = (
    "The bakery opens at seven on weekdays.",
    "Tuning a model's kernels for its hardware cuts the time of each inference.",
    "Swifts can stay in the air for ten months.",
)

folder = Path(sys.argv[1] if sys.argv[1:] else "minilm")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding(length=TOKENS)
tokenizer.enable_truncation(TOKENS)


def inputs_for(text: str) -> dict[str, np.ndarray]:
    tokens = tokenizer.encode(text)
    return {
        "input_ids": np.array([tokens.ids], np.int64),
        "attention_mask": np.array([tokens.attention_mask], np.int64),
        "token_type_ids": np.array([tokens.type_ids], np.int64),
    }


if not (folder / "manifest.json").exists():
    # A real sentence fixes the model's symbolic sizes, and is what the result is checked on.
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(sample := folder / "sample.npz", **inputs_for(QUESTION))
    source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tune = [sys.executable, "-m", "trimfleet.cli", "tune", source, "--inputs", sample]
    subprocess.run([*tune, "--time", "60s", "--out", folder], check=True)

model = load(folder)


def embedding(text: str) -> np.ndarray:
    inputs = inputs_for(text)
    (states,) = model.run(inputs)
    mean = states[inputs["attention_mask"] == 1].mean(0)
    return mean / np.linalg.norm(mean)


print(f"\n{QUESTION}")
question = embedding(QUESTION)
for similarity, sentence in sorted(((embedding(s) @ question, s) for s in SENTENCES), reverse=True):
    print(f"{similarity:6.2f}  {sentence}")
