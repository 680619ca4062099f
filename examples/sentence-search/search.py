"""Tunes all-MiniLM-L6-v2 as it is published, then searches a few sentences with it."""

import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from trimfleet.runtime import load

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_BATCH, MAX_TOKENS = 32, 256
# Twenty short questions are expected for each batch of sentences that is indexed.
USUAL = ("batch_size=1,sequence_length=12:20", "batch_size=8,sequence_length=32:1")
QUESTION = "How can I make my neural network answer sooner?"
SENTENCES = (
    "The bakery opens at seven on weekdays.",
    "Tuning a model's kernels for its hardware cuts the time of each inference.",
    "Swifts can stay in the air for ten months.",
)

folder = Path(sys.argv[1] if sys.argv[1:] else "minilm")
tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
tokenizer.enable_padding()  # To the longest sentence of a batch.
tokenizer.enable_truncation(MAX_TOKENS)


def inputs_for(texts: Sequence[str]) -> dict[str, np.ndarray]:
    batch = tokenizer.encode_batch(list(texts))
    return {
        "input_ids": np.array([tokens.ids for tokens in batch], np.int64),
        "attention_mask": np.array([tokens.attention_mask for tokens in batch], np.int64),
        "token_type_ids": np.array([tokens.type_ids for tokens in batch], np.int64),
    }


if not (folder / "manifest.json").exists():
    # The result is checked on real sentences.
    folder.mkdir(parents=True, exist_ok=True)
    np.savez(sample := folder / "sample.npz", **inputs_for(SENTENCES))
    source = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    tune = [sys.executable, "-m", "trimfleet.cli", "tune", source, "--inputs", sample]
    ranges = ["--dim", f"batch_size=1..{MAX_BATCH}", "--dim", f"sequence_length=1..{MAX_TOKENS}"]
    usual = [word for sizes in USUAL for word in ("--usual", sizes)]
    subprocess.run([*tune, *ranges, *usual, "--time", "60s", "--out", folder], check=True)

model = load(folder)


def embeddings(texts: Sequence[str]) -> np.ndarray:
    """A unit vector for each of up to `MAX_BATCH` texts: the direction of its tokens' mean."""
    inputs = inputs_for(texts)
    (states,) = model.run(inputs)
    sums = (states * inputs["attention_mask"][..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


print(f"\n{QUESTION}")
(question,) = embeddings([QUESTION])
similarities = embeddings(SENTENCES) @ question
for similarity, sentence in sorted(zip(similarities, SENTENCES, strict=True), reverse=True):
    print(f"{similarity:6.2f}  {sentence}")
