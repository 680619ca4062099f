"""Small models with symbolic sizes, for tuning over ranges."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import numpy_helper

from support.kernels import link_model
from trimfleet.client.onnx_files import model_file
from trimfleet.client.submission.entry import Entry
from trimfleet.client.submission.prepared import prepare
from trimfleet.core.model import LeftOut


def _parsed(text, **shapes):
    """The model in ONNX's text form, with seeded weights of the given shapes."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + text)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        fan_in = np.prod(shape[1:]) if len(shape) == 4 else shape[0]
        values = random.standard_normal(shape) / np.sqrt(fan_in)
        model.graph.initializer.append(numpy_helper.from_array(values.astype("float32"), name))
    onnx.checker.check_model(model)
    return model


def mlp(width=64):
    return _parsed(
        f"""mlp (float[batch, length, {width}] x) => (float[batch, length, {width}] y) {{
            h = MatMul(x, up)
            r = Relu(h)
            y = MatMul(r, down)
        }}""",
        up=(width, 2 * width),
        down=(2 * width, width),
    )


def conv_net(pads=1):
    """Without pads, it needs an image of at least 7 by 7."""
    padding = f"pads = [{pads}, {pads}, {pads}, {pads}]"
    return _parsed(
        f"""net (float[n, 3, height, width] x) => (float[n, 16, ?, ?] map, float[n, 10] y) {{
            a = Conv<{padding}, strides = [2, 2]>(x, first)
            r = Relu(a)
            map = Conv<{padding}>(r, second)
            p = GlobalAveragePool(map)
            f = Flatten(p)
            y = MatMul(f, head)
        }}""",
        first=(16, 3, 3, 3),
        second=(16, 16, 3, 3),
        head=(16, 10),
    )


def decoder():
    """One attention layer with a cache of keys and values, and a mask over `total` tokens."""
    return _parsed(
        """decoder (
            int64[1, new] ids, float[1, total] mask,
            float[1, 2, past, 16] past_keys, float[1, 2, past, 16] past_values
        ) => (float[1, new, 50] logits, float[1, 2, total, 16] keys, float[1, 2, total, 16] values)
        <int64[4] heads = {1, -1, 2, 16}, int64[3] joined = {1, -1, 32}, float scale = {0.25}> {
            x = Gather(table, ids)
            q0 = MatMul(x, wq)
            k0 = MatMul(x, wk)
            v0 = MatMul(x, wv)
            q1 = Reshape(q0, heads)
            k1 = Reshape(k0, heads)
            v1 = Reshape(v0, heads)
            q = Transpose<perm = [0, 2, 1, 3]>(q1)
            k = Transpose<perm = [0, 2, 1, 3]>(k1)
            v = Transpose<perm = [0, 2, 1, 3]>(v1)
            keys = Concat<axis = 2>(past_keys, k)
            values = Concat<axis = 2>(past_values, v)
            kt = Transpose<perm = [0, 1, 3, 2]>(keys)
            s0 = MatMul(q, kt)
            s1 = Mul(s0, scale)
            s = Add(s1, mask)
            p = Softmax<axis = -1>(s)
            o0 = MatMul(p, values)
            o1 = Transpose<perm = [0, 2, 1, 3]>(o0)
            o = Reshape(o1, joined)
            logits = MatMul(o, head)
        }""",
        table=(50, 32),
        wq=(32, 32),
        wk=(32, 32),
        wv=(32, 32),
        head=(32, 50),
    )


def filtered(width=128):
    """A layer, then only the rows whose score is positive, then two more layers."""
    return _parsed(
        f"""filtered (float[length, {width}] x) => (float[?, {width}] y)
        <float zero = {{0}}, int64[1] flat = {{-1}}> {{
            a = MatMul(x, first)
            h = Tanh(a)
            score = MatMul(h, scorer)
            positive = Greater(score, zero)
            flags = Reshape(positive, flat)
            found = NonZero(flags)
            rows = Reshape(found, flat)
            kept = Gather(h, rows)
            b = MatMul(kept, second)
            r = Tanh(b)
            y = MatMul(r, third)
        }}""",
        first=(width, width),
        scorer=(width, 1),
        second=(width, width),
        third=(width, width),
    )


def decoder_feed(new, past, seed=0):
    random = np.random.default_rng(seed)
    keys, values = random.standard_normal((2, 1, 2, past, 16), np.float32)
    mask = random.standard_normal((1, past + new), np.float32)
    ids = random.integers(0, 50, (1, new))
    return {"ids": ids, "mask": mask, "past_keys": keys, "past_values": values}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def built(model, folder, *, partitioned=False, **dims):
    """The folder of the untuned model, with its source beside it. `dims` are as --dim has them."""
    onnx.save(model, path := folder / "m.onnx")
    asked = prepare(Entry(path, dims=dims), model_file.read(path))
    options = {"ranges": asked.ranges, "left_out": LeftOut() if partitioned else None}
    linker, chosen = link_model(path, folder, shapes=asked.shapes, **options)
    linker.complete(chosen, folder / "out")
    return folder / "out"


def assert_right(run, source, feeds, tolerance=1e-4):
    session = onnxruntime.InferenceSession(source)
    for feed in feeds:
        for found, right in zip(run(feed), session.run(None, feed), strict=True):
            np.testing.assert_allclose(found, right, tolerance, tolerance, strict=True)
