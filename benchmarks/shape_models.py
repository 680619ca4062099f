"""The files of `make bench-shapes`. `python -m benchmarks.shape_models NAME...` writes them.

Each model has model.onnx with its symbolic sizes, sample.npz and flags.txt for tuning, and
unseen.npz, which is the stock of the other inputs.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, real_inputs
from benchmarks.partitioned_models import FILES
from benchmarks.paths import RESULTS_DIR, ROOT
from benchmarks.shape_requests import (
    CACHE,
    FAMILIES,
    NEW,
    PAST,
    SAMPLE_RATE_HZ,
    Stock,
    decoder_feed,
)

_MINILM, _WAV2VEC2 = "Xenova/all-MiniLM-L6-v2", "facebook/wav2vec2-base-960h"
_GPT2, _GPT2_LAYERS, _GPT2_HEADS, _GPT2_DEPTH = "distilbert/distilgpt2", 6, 12, 64
_PARTS = [f"{layer}.{kind}" for layer in range(_GPT2_LAYERS) for kind in ("key", "value")]
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx.json"
# Sentences of `real_inputs`, which a language model put into the voice's phonetic alphabet.
_SEEN_SPEECH = (
    "plˈiːz sˈɛnd ðə sˈaɪnd kˈɑːntɹækt tʊ ˌaʊɚɹ ˈɑːfɪs bᵻfˌoːɹ ðɪ ˈɛnd ʌv mˈɑːɹtʃ. "
    "ɐ pɹˈaɪm nˈʌmbɚ hɐz ɛɡzˈæktli tˈuː dɪvˈaɪzɚz."
)
_UNSEEN_SPEECH = (
    "ðə fˈɛɹi lˈiːvz æt hˈæf pˈæst sˈɪks, ʌnlˈɛs ðə fˈɑːɡ hɐz klˈoʊzd ðə hˈɑːɹbɚ. "
    "nˈoʊbɑːdi kʊd ɛksplˈeɪn wˌaɪ ðə bˈækʌp hɐdbɪn ˈɛmpti fɔːɹ θɹˈiː wˈiːks. "
    "ʃiː tˈuːnd ðə tʃˈɛloʊ, ˈoʊpənd ðə wˈɪndoʊ, ænd bɪɡˈæn tə plˈeɪ."
)


def _folder(name: str) -> Path:
    return RESULTS_DIR / "work" / f"shapes-{name}"


def folder_of(name: str) -> Path:
    """The model's files, written by another process so that torch stays out of this one."""
    if not (_folder(name) / "sample.npz").exists():
        command = [sys.executable, "-m", "benchmarks.shape_models", name]
        subprocess.run(command, check=True, cwd=ROOT, stdout=sys.stderr)
    return _folder(name)


def _download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(repository, file))


def _export_resnet18(path: Path) -> None:
    import torch

    from benchmarks import models

    torch.onnx.export(
        models.resnet18_pretrained()[0],
        (torch.zeros(2, 3, 192, 224),),
        path,
        input_names=["x"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"},),
        external_data=False,
        verbose=False,
    )


def _export_wav2vec2(path: Path) -> None:
    import torch
    import transformers

    torch.onnx.export(
        transformers.Wav2Vec2ForCTC.from_pretrained(_WAV2VEC2).eval(),
        (torch.zeros(1, 2 * SAMPLE_RATE_HZ),),
        path,
        input_names=["input_values"],
        output_names=["logits"],
        dynamic_shapes=({1: "samples"},),
        external_data=False,
        verbose=False,
    )


def _empty_cache(past: int) -> dict[str, Any]:
    shape = 1, _GPT2_HEADS, past, _GPT2_DEPTH
    return {f"{CACHE}.{part}": np.zeros(shape, np.float32) for part in _PARTS}


def _export_decoder(path: Path) -> None:
    """With the ports, the names of sizes and the exporter of Hugging Face's optimum."""
    import torch
    import transformers

    class Decoder(torch.nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModelForCausalLM.from_pretrained(_GPT2)

        def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
            cache = transformers.DynamicCache()
            for layer in range(_GPT2_LAYERS):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            found = self.model(
                input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache
            )
            return found.logits, *(x for each in cache.layers for x in (each.keys, each.values))

    feed, total = decoder_feed(range(5), _empty_cache(7)), f"{PAST} + {NEW}"
    axes = {name: {1: NEW} for name in ("input_ids", "position_ids", "logits")}
    axes["attention_mask"] = {1: total}
    for part in _PARTS:
        axes |= {f"{CACHE}.{part}": {2: PAST}, f"present.{part}": {2: total}}
    torch.onnx.export(
        Decoder().eval(),
        tuple(map(torch.from_numpy, feed.values())),
        path,
        input_names=list(feed),
        output_names=["logits", *(f"present.{part}" for part in _PARTS)],
        dynamic_axes=axes,
        opset_version=18,
        dynamo=False,
    )


_WRITERS = {
    "minilm": lambda path: shutil.copyfile(_download(_MINILM, "onnx/model.onnx"), path),
    "minilm_int8": lambda path: shutil.copyfile(
        _download(_MINILM, "onnx/model_quantized.onnx"), path
    ),
    "resnet18": _export_resnet18,
    "wav2vec2": _export_wav2vec2,
    "piper": FILES["piper"][0],
    "distilgpt2": _export_decoder,
}


def _token_rows(repository: str, rows: int, length: int, *, unseen: bool) -> Any:
    """Each row is the sentences in another order, as often as it takes to fill it."""
    from transformers import AutoTokenizer

    random, sentences = np.random.default_rng(2026), real_inputs.sentences(unseen=unseen)
    texts = [" ".join(random.permutation(sentences * 4)) for _ in range(rows)]
    tokens = AutoTokenizer.from_pretrained(repository)(texts, truncation=True, max_length=length)
    return np.array(tokens["input_ids"], np.int64)


def _phoneme_ids(*, unseen: bool) -> Any:
    """As Piper has them: between marks for the start and the end, with a pause after each."""
    ids = json.loads(_download(*_VOICE).read_text())["phoneme_id_map"]
    text = "_".join(f"^{_UNSEEN_SPEECH if unseen else _SEEN_SPEECH}$")
    return np.array([ids[phoneme][0] for phoneme in text], np.int64)


def _spoken(samples: int, *, unseen: bool) -> Any:
    """Piper's speech, at the rate and the variance that wav2vec2 takes."""
    from scipy.signal import resample_poly

    ids = _phoneme_ids(unseen=unseen)
    feed = FAMILIES["piper"].cut({"ids": ids}, len(ids))
    speech = harness.session_of(folder_of("piper") / "model.onnx").run(None, feed)[0].ravel()
    rate_hz = json.loads(_download(*_VOICE).read_text())["audio"]["sample_rate"]
    speech = np.resize(resample_poly(speech, SAMPLE_RATE_HZ, rate_hz), samples)
    return ((speech - speech.mean()) / speech.std()).astype(np.float32)


def _stock(name: str, *, unseen: bool) -> Stock:
    most = FAMILIES[name].highest
    if name == "resnet18":
        crops = real_inputs.photographs("x", most["batch"], unseen=unseen, pixels=most["width"])
        return {"x": crops["x"][:, 0]}
    if name == "wav2vec2":
        return {"speech": _spoken(most["samples"], unseen=unseen)}
    if name == "piper":
        return {"ids": _phoneme_ids(unseen=unseen)}
    if name == "distilgpt2":
        (ids,) = _token_rows(_GPT2, 1, most[PAST] + most[NEW], unseen=unseen)
        feed = decoder_feed(ids[: most[PAST]], empty := _empty_cache(0))
        _, *cache = harness.session_of(_folder(name) / "model.onnx").run(None, feed)
        return {"ids": ids, **dict(zip(empty, cache, strict=True))}
    return {"ids": _token_rows(_MINILM, most["batch_size"], most[NEW], unseen=unseen)}


def prepare(name: str) -> None:
    folder, family = _folder(name), FAMILIES[name]
    folder.mkdir(parents=True, exist_ok=True)
    _WRITERS[name](folder / "model.onnx")
    (folder / "flags.txt").write_text(" ".join(family.flags) + "\n")
    np.savez(folder / "unseen.npz", **_stock(name, unseen=True))
    sample = family.cut(_stock(name, unseen=False), **family.sample)
    np.savez(folder / "sample.npz", **sample)  # Last, since it marks the folder as complete.


if __name__ == "__main__":
    for wanted in sys.argv[1:]:
        prepare(wanted)
