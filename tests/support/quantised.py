"""Small float models, and what `onnxruntime.quantization` makes of them."""

import logging

import numpy as np
import onnx
from onnxruntime import quantization

from support import models
from support.kernels import link_model
from trimfleet.agent.workers.narrow_checks import check_quantised
from trimfleet.core.manifest import WHOLE

CNN = """cnn (float[1,3,20,20] x) => (float[1,10] y) {
    a = Conv <pads = [1,1,1,1]> (x, w1, b1)  b = Relu(a)
    c = MaxPool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]> (b)
    d = Conv <pads = [1,1,1,1]> (c, w2)
    e = Conv <pads = [1,1,1,1], group = 64> (d, w3, b3)
    f = Add(e, c)  g = Relu(f)
    h = Conv(g, w4)  i = Conv <group = 2> (g, w5)
    j = Concat <axis = 1> (h, i)
    k = AveragePool <kernel_shape = [3,3], strides = [2,2], pads = [1,1,1,1]> (j)
    l = GlobalAveragePool(k)  m = Flatten(l)
    y = Gemm <transB = 1> (m, w6, b6)
}"""
CNN_WEIGHTS = {"w1": (64, 3, 3, 3), "b1": (64,), "w2": (64, 64, 3, 3), "w3": (64, 1, 3, 3)}
CNN_WEIGHTS |= {"w4": (16, 64, 1, 1), "w5": (24, 32, 1, 1), "w6": (10, 40), "b6": (10,)}
CNN_WEIGHTS |= {"b3": (64,)}

ENCODER = """encoder (float[1,12,32] x) => (float[1,12,32] y) {
    n = LayerNormalization(x, gain, bias)
    q0 = MatMul(n, wq)  q1 = Add(q0, bias)  q2 = Reshape(q1, split)
    k0 = MatMul(n, wk)  k2 = Reshape(k0, split)
    v0 = MatMul(n, wv)  v1 = Add(gain, v0)  v2 = Reshape(v1, split)
    q = Transpose <perm = [0,2,1,3]> (q2)
    k = Transpose <perm = [0,2,3,1]> (k2)
    v = Transpose <perm = [0,2,1,3]> (v2)
    s0 = MatMul(q, k)  s1 = Div(s0, four)  s = Softmax(s1)
    m0 = MatMul(s, v)  m1 = Transpose <perm = [0,2,1,3]> (m0)  m = Reshape(m1, whole)
    r = Add(m, x)  u0 = MatMul(r, wide)  u = Sigmoid(u0)  y = MatMul(u, narrow)
}"""
ENCODER_WEIGHTS = dict.fromkeys(("wq", "wk", "wv"), (32, 32)) | {"gain": (32,), "bias": (32,)}
ENCODER_WEIGHTS |= {"wide": (32, 70), "narrow": (70, 32), "four": np.float32(4)}
ENCODER_WEIGHTS |= {"split": np.array([1, 12, 2, 16]), "whole": np.array([1, 12, 32])}


def cnn(path):
    return models.save(path, CNN, 13, **CNN_WEIGHTS)


def encoder(path):
    return models.save(path, ENCODER, 17, **ENCODER_WEIGHTS)


def samples_for(path, count=8, seed=0):
    """With one more leading axis."""
    shape = [dim.dim_value for dim in onnx.load(path).graph.input[0].type.tensor_type.shape.dim]
    return np.random.default_rng(seed).standard_normal((count, *shape), np.float32)


class _Feeds(quantization.CalibrationDataReader):
    def __init__(self, samples):
        self._feeds = iter({"x": x} for x in samples)

    def get_next(self):
        return next(self._feeds, None)


def quantised(path, form, activations="QUInt8", weights="QInt8", **settings):
    """`form` is QDQ, QOperator or dynamic. The file is beside the float one."""
    out, types = path.with_name("quantised.onnx"), quantization.QuantType
    settings["weight_type"] = types[weights]
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(path, out, **settings)
        else:
            settings |= {"activation_type": types[activations]}
            feeds, form = _Feeds(samples_for(path)), quantization.QuantFormat[form]
            quantization.quantize_static(path, out, feeds, form, **settings)
    finally:
        logging.disable(logging.NOTSET)
    return out


def checked_by_layer(path, folder, **options):
    """The lowered model, the built one and its check, once layers and samples are right."""
    linker, chosen = link_model(path, folder, **options)
    check, model = (
        linker.lowered.check(path, folder / "lowered"),
        linker.load(chosen, folder / "out"),
    )
    check_quantised(linker, chosen, folder / "out", {WHOLE: check})
    check.every_sample(model.run)
    return linker.lowered, model, check
