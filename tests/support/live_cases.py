"""Small models whose inputs name their sizes, a few operators to each."""

# ruff: noqa: E501  # ONNX's text format.

import numpy as np

from support import models
from support.cases import ints
from support.live_models import ranges_of

END = 2**63 - 1
ENDS = {
    "b": (1, 3),
    "n": (1, 21),
    "m": (1, 9),
    "e": (0, 9),
    "h": (1, 13),
    "w": (1, 18),
    "H": (5, 16),
    "W": (5, 21),
    "L": (1, 3000),
    "past": (0, 20),
    "total": ("past", "m"),
}
"""Of each name's range."""
_NUMBERS = {f"i{n}".replace("-", "_"): ints(n) for n in range(-9, 10)}
_NUMBERS |= {f"s{n}".replace("-", "_"): np.int64(n) for n in range(-3, 4)}
_NUMBERS |= {"end": ints(END), "start": ints(-END), "half": np.float32(0.5)}


def case(inputs, body, opset=20, tolerance=1e-5, **weights):
    """Its outputs are the values that no node reads. `i_2` is [-2], and `s2` is 2 with no axes."""

    def made():
        model = models.model(f"g ({inputs}) => () {{ {body} }}", opset, **weights)
        graph = model.graph
        read = {name for node in graph.node for name in node.input}
        numbers = {name: _NUMBERS[name] for name in sorted(read & _NUMBERS.keys())}
        graph.initializer.extend(models.model("g () => () {}", **numbers).graph.initializer)
        for name in (name for node in graph.node for name in node.output if name not in read):
            graph.output.add(name=name)
        return model, ranges_of(model, ENDS), tolerance

    return made


def scales(*spatial):
    return np.float32([1, 1, *spatial])


COMPILED = {
    "slices with fixed bounds": case(
        "float[b,n,3] x",
        """a = Slice(x, i2, end, i1)  c = Slice(x, i_3, end, i1)  d = Slice(x, i0, i_2, i1, i3)
        f = Slice(x, i1, i7, i1, i2)  g = Slice(x, i_7, i5, i_2)  j = Slice(x, i_1, start, i2, i_1)
        k = Slice(x, start, i_1, i0)  l = Slice(x, i1, end, i1, end)""",
    ),
    "slices with live bounds": case(
        "float[n,2] x, float[e] z",
        """k = Shape(z)  a = Slice(x, i0, k, i0)  o = Neg(k)  c = Slice(x, o, end, i0)
        t = Sub(k, i4)  d = Slice(x, t, k, i0, i2)  f = Slice(table, i0, k, i0)  g = Slice(table, k, i_1, i0)""",
        table=(12, 5),
    ),
    "an old slice and pad": case(
        "float[n,m] x",
        "a = Slice <starts=[1,-3], ends=[100,-1]> (x)  c = Pad <pads=[1,0,2,3], value=1.5> (x)",
        opset=9,
    ),
    "pads": case(
        "float[b,H,3] x",
        """a = Pad(x, grow, half)  c = Pad(x, crop)  d = Pad <mode="edge"> (x, grow)
        f = Pad <mode="reflect"> (x, pair, , i1)  g = Pad <mode="wrap"> (x, pair, , i1)""",
        grow=ints(0, 2, 1, 1, 3, 0), crop=ints(0, -2, 0, 0, 1, -1), pair=ints(2, 3),
    ),
    "padding to a multiple": case(
        "float[2,n] x",
        """k = Shape <start=1> (x)  o = Neg(k)  r = Mod(o, i4)  p = Concat <axis=0> (i0, i0, i0, r)
        a = Pad(x, p)  y = Reshape(a, fours)""",
        fours=ints(2, -1, 4),
    ),
    "ranges": case(
        "float[n,e] x",
        """k = Shape(x)  p = Gather(k, s0)  q = Gather(k, s1)  a = Range(s0, p, s1)  c = Range(q, p, s2)
        d = Range(p, s_2, s_3)  t = Add(p, q)  f = Range(p, t, s1)  u = Cast <to=1> (p)  g = Range(zero, u, two)""",
        zero=np.float32(0), two=np.float32(2),
    ),
    "arithmetic on sizes": case(
        "float[n,m] x",
        """p = Shape <end=1> (x)  q = Shape <start=1> (x)  d = Sub(p, q)  a = Div(d, i3)  c = Mod(d, i4)
        f = Mod <fmod=1> (d, i4)  g = Div(p, q)  j = Less(p, q)  k = Where(j, p, i7)  l = Abs(d)  o = Size(x)
        u = Cast <to=1> (p)  r = Sqrt(u)  v = Mul(u, half)  z = Ceil(v)  t = Max(p, q, i4)  y = Cast <to=9> (d)""",
    ),
    "tiles and expansions": case(
        "float[b,1,e] x, float[m] z",
        """k = Shape(z)  a = Tile(x, times)  r = Concat <axis=0> (i1, k, k)  c = Tile(x, r)
        t = Concat <axis=0> (k, i1)  d = Expand(x, t)  f = Expand(row, t)  g = ConstantOfShape(r)""",
        times=ints(2, 3, 2), row=(1, 5),
    ),
    "concatenations": case(
        "float[b,e,9] x, float[b,m,9] z",
        """a = Concat <axis=1> (x, z, x)  r = Relu(x)  t = Tanh(z)  c = Concat <axis=1> (r, t)  d = MatMul(c, v)
        f = Concat <axis=0> (z, z)  g = Concat <axis=-1> (x, x)""",
        v=(9, 4),
    ),
    "splits": case(
        "float[H,6] x",
        """a, c = Split <num_outputs=2> (x)  d, f, g = Split <axis=1, num_outputs=3> (x)
        k = Shape <end=1> (x)  r = Sub(k, i3)  p = Concat <axis=0> (r, i3)  j, l = Split(x, p)""",
    ),
    "gathers": case(
        "float[H,4] x, int64[b,e] ids",
        """a = Gather(x, s_1)  c = Gather(x, i2)  d = Gather(x, ids)  o = Neg(ids)  f = Gather(x, o)
        g = Gather(table, o)  j = Gather <axis=1> (x, ids)  k = Gather(x, some)
        l = Shape <end=1> (x)  p = Sub(l, i2)  q = Gather(x, p)""",
        table=(7, 19), some=ints(-2, 0, 4),
    ),
    "a gather beyond the least size": case("float[n,2] x", "y = Gather(x, s_1)  z = Gather(x, s0)"),
    "gathers and scatters of elements": case(
        "float[H,m] x, int64[2,m] at, int64[b,1] rows",
        "a = GatherElements(x, at)  c = GatherND(x, rows)  u = Slice(x, i0, i1, i0)  d = ScatterND(x, one, u)",
        one=ints([2]),
    ),
    "reshapes and transposes": case(
        "float[b,n,6] x",
        """a = Reshape(x, flat)  c = Reshape(x, heads)  t = Transpose <perm=[0,2,1,3]> (c)  d = Reshape(t, rows)
        f = Flatten <axis=2> (t)  u = Unsqueeze(x, i1)  g = Squeeze(u, i1)  j = Transpose(x)  k = Reshape(j, pairs)""",
        flat=ints(-1), heads=ints(0, 0, 2, -1), rows=ints(0, -1, 3), pairs=ints(-1, 2),
    ),
    "a reshape to a size that may be zero": case(
        "float[3,e] x",
        "k = Shape <start=1> (x)  p = Concat <axis=0> (i3, k, i1)  r = Relu(x)  y = Reshape(r, p)",
    ),
    "reductions": case(
        "float[b,n,m] x",
        """a = ReduceMean(x, i1)  c = ReduceSum <keepdims=0> (x, i2)  d = ReduceMax(x, outer)  f = ReduceMean(x)
        g = ReduceL2(x, i1)  j = ReduceLogSumExp(x, i2)  k = ReduceProd(x, i0)  l = ArgMax <axis=1> (x)
        o = ArgMin <axis=2, select_last_index=1> (x)""",
        outer=ints(0, 2),
    ),
    "reductions and products of nothing": case(
        "float[3,e] x, float[e,m] z",
        "a = ReduceSum(x, i1)  c = ReduceSum(z, i0)  d = MatMul(x, z)  f = ReduceMax(x, i1)  g = Softmax(x)",
    ),
    "reductions of integers": case(
        "int64[b,n] x", "a = ReduceSum(x, i1)  c = ReduceMax(x, i0)  d = ReduceMean(x, i1)"
    ),
    "softmaxes": case(
        "float[b,n,m] x", "a = Softmax(x)  c = Softmax <axis=1> (x)  d = LogSoftmax <axis=0> (x)"
    ),
    "old softmaxes": case(
        "float[b,n,m] x", "a = Softmax <axis=1> (x)  c = Softmax <axis=2> (x)  d = LogSoftmax(x)", opset=11
    ),
    "norms": case(
        "float[b,6,H,W] x",
        """a = InstanceNormalization(x, g, s)  c = GroupNormalization <num_groups=2> (x, g, s)
        t = Transpose <perm=[0,2,3,1]> (x)  d = LayerNormalization(t, g, s)  f = BatchNormalization(x, g, s, s, v)""",
        opset=21, tolerance=1e-4, g=(6,), s=(6,), v=np.full(6, 2, np.float32),
    ),
    "a norm over a live axis, spelt out": case(
        "float[b,W] x",
        """u = ReduceMean(x, i1)  d = Sub(x, u)  q = Mul(d, d)  v = ReduceMean(q, i1)  p = Add(v, half)
        r = Sqrt(p)  y = Div(d, r)  z = LpNormalization(x)""",
    ),
    "pools": case(
        "float[b,5,h,w] x",
        """a = MaxPool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]> (x)  c = GlobalAveragePool(x)
        d = AveragePool <kernel_shape=[3,2], pads=[1,1,1,0]> (x)  f = GlobalMaxPool(x)
        g = AveragePool <kernel_shape=[3,3], strides=[2,1], pads=[1,1,1,1], count_include_pad=1> (x)
        j = MaxPool <kernel_shape=[2,3], auto_pad="SAME_UPPER"> (x)  k = AveragePool <kernel_shape=[2,3], auto_pad="SAME_LOWER"> (x)""",
    ),
    "pools with ceil mode": case(
        "float[1,5,H,W] x",
        """a = AveragePool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1> (x)
        c = AveragePool <kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1], ceil_mode=1, count_include_pad=1> (x)
        d = MaxPool <kernel_shape=[2,3], strides=[3,2], ceil_mode=1> (x)
        f = MaxPool <kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1> (x)
        g = AveragePool <kernel_shape=[2,2], strides=[3,3], ceil_mode=1, count_include_pad=1> (x)
        j = AveragePool <kernel_shape=[2,3], strides=[4,2], dilations=[2,2], ceil_mode=1> (x)""",
    ),
    "a residual block": case(
        "float[b,8,h,w] x",
        """a = Conv <pads=[1,1,1,1]> (x, k, s)  r = Relu(a)  d = Conv <pads=[1,1,1,1]> (r, k)  t = Add(d, r)
        p = GlobalAveragePool(t)  f = Flatten(p)  y = Gemm <transB=1> (f, v)""",
        tolerance=1e-4, k=(8, 8, 3, 3), s=(8,), v=(5, 8),
    ),
    "strided and depthwise convolutions": case(
        "float[1,6,H,W] x",
        """a = Conv <strides=[2,3], dilations=[2,1], pads=[0,1,2,0]> (x, k)
        c = Conv <group=6, strides=[2,2], pads=[1,1,1,1]> (x, each)""",
        k=(4, 6, 3, 3), each=(6, 1, 3, 3),
    ),
    "same padding": case(
        "float[1,3,h,w] x",
        """a = Conv <auto_pad="SAME_UPPER", strides=[2,2]> (x, k)  c = Conv <auto_pad="SAME_LOWER", strides=[3,1]> (x, k)
        d = Conv <auto_pad="SAME_LOWER"> (x, k)""",
        k=(4, 3, 3, 2),
    ),
    "transposed convolutions": case(
        "float[b,6,h,w] x",
        """a = ConvTranspose <group=2, strides=[2,3], pads=[1,1,0,1], output_padding=[1,0]> (x, k)
        c = ConvTranspose <strides=[2,2]> (x, two)""",
        k=(6, 2, 3, 3), two=(6, 3, 2, 2),
    ),
    "transposed convolutions of a signal": case(
        "float[b,6,n] x",
        """a = ConvTranspose <strides=[4], pads=[2,2]> (x, k, s)  c = ConvTranspose <strides=[2], pads=[5,0], output_padding=[1]> (x, k)
        d = ConvTranspose <strides=[3]> (x, k)  f = ConvTranspose <strides=[8], output_padding=[3]> (x, k)
        g = ConvTranspose <strides=[2], pads=[0,7]> (x, k)""",
        k=(6, 5, 8), s=(5,),
    ),
    "a skip connection around a stride": case(
        "float[1,4,H,W] x",
        """a = MaxPool <kernel_shape=[2,2], strides=[2,2], ceil_mode=1> (x)
        c = Conv <strides=[2,2], pads=[1,1,1,1]> (x, k)  y = Add(a, c)  z = Concat <axis=1> (a, c)""",
        k=(4, 4, 3, 3),
    ),
    "cumulative sums": case(
        "float[b,n] x, int64[b,n] k",
        "a = CumSum(x, s1)  c = CumSum <reverse=1, exclusive=1> (x, s1)  d = CumSum(k, s0)",
    ),
    "triangles and masks": case(
        "float[b,n,m] x, bool[b,1,m] mask",
        """a = Trilu(x)  c = Trilu <upper=0> (x, s_1)  k = Shape(x)  p = Gather(k, s1)  q = Gather(k, s2)
        o = Sub(q, p)  d = Trilu(x, o)  f = Where(mask, x, half)""",
    ),
    "products": case(
        "float[b,n,m] x, float[m,h] z, float[m] v",
        "a = MatMul(x, z)  c = MatMul(x, v)  d = MatMul(v, z)  f = Gemm <transA=1, alpha=0.5> (z, z)",
    ),
    "attention with a cache": case(
        "float[b,m,16] x, float[b,2,past,8] keys, float[b,2,past,8] values, int64[b,total] mask",
        """qkv = MatMul(x, k)  r = Reshape(qkv, heads)  t = Transpose <perm=[0,2,1,3]> (r)
        q, nk, nv = Split <axis=1, num_outputs=3> (t)  ak = Concat <axis=2> (keys, nk)  av = Concat <axis=2> (values, nv)
        kt = Transpose <perm=[0,1,3,2]> (ak)  s = MatMul(q, kt)
        old = Shape <start=2, end=3> (keys)  all = Shape <start=2, end=3> (ak)
        rows = Slice(causal, old, all, i0)  seen = Slice(rows, i0, all, i1)  c = Where(seen, s, low)
        f = Cast <to=1> (mask)  u = Unsqueeze(f, middle)  g = Add(c, u)  p = Softmax(g)  y = MatMul(p, av)
        new_keys = Identity(ak)  new_values = Identity(av)""",
        k=(16, 48), heads=ints(0, 0, 6, 8), causal=np.tri(32, dtype=bool), low=np.float32(-1e4),
        middle=ints(1, 2), tolerance=1e-4,
    ),
    "attention to keys that may be none": case(
        "float[m,8] q, float[8,e] k, float[e,8] v", "s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)"
    ),
    "dynamic quantisation": case(
        "float[b,n,20] x",
        """q, s, z = DynamicQuantizeLinear(x)  p = MatMulInteger(q, k, z)  f = Cast <to=1> (p)
        t = Mul(s, small)  y = Mul(f, t)""",
        k=np.random.default_rng(0).integers(-60, 60, (20, 11), np.int8), small=np.float32(0.01),
    ),
    "an integer convolution": case(
        "uint8[b,5,h,w] x",
        "y = ConvInteger <pads=[1,1,1,1]> (x, k, z)",
        k=np.random.default_rng(0).integers(0, 255, (7, 5, 3, 3), np.uint8), z=np.uint8(1),
    ),
    "sizes that broadcast only where they are 1": case("float[b,m] x, float[1,m] z", "y = Add(x, z)"),
    "depth to space, and back": case(
        "float[b,8,h,w] x", "a = DepthToSpace <blocksize=2> (x)  r = Relu(a)  c = SpaceToDepth <blocksize=2> (r)"
    ),
    "a zero in a live shape keeps the old size": case(
        "float[e,3] x", "k = Shape <end=1> (x)  p = Concat <axis=0> (i_1, k)  y = Reshape(x, p)"
    ),
    "values that are always empty": case(
        "float[b,n] x",
        """a = Slice(x, end, i0, i1)  c = Reshape(a, i_1)  d = Tile(x, never)  f = Gather(a, s0)
        g = Flatten <axis=0> (a)  j = Concat <axis=1> (a, x)""",
        never=ints(2, 0),
    ),
    "strided windows with same padding": case(
        "float[1,2,h,w] x",
        """y = MaxPool <kernel_shape=[3,2], strides=[2,2], auto_pad="SAME_UPPER"> (x)
        z = ConvTranspose <strides=[2,3], auto_pad="SAME_UPPER"> (x, k)""",
        k=(2, 3, 3, 4),
    ),
    "resizes by whole factors": case(
        "float[b,9,h,w] x",
        """c = Conv(x, k)  a = Resize <mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor"> (c, , two)
        d = Resize <mode="linear"> (c, , two)  f = Resize(x, , odd)
        g = Resize <mode="linear", coordinate_transformation_mode="pytorch_half_pixel"> (x, , odd)
        j = Resize <mode="linear", coordinate_transformation_mode="align_corners"> (x, , two)
        l = Resize <mode="cubic"> (x, , two)""",
        k=(9, 9, 1, 1), two=scales(2, 2), odd=scales(3, 1),
    ),
    "resizes by fractions": case(
        "float[1,2,H,W] x",
        """a = Resize(x, , k)  c = Resize <mode="linear"> (x, , k)  d = Resize <nearest_mode="ceil", axes=[-1]> (x, , third)
        f = Resize <mode="linear", coordinate_transformation_mode="pytorch_half_pixel"> (x, , small)
        g = Resize <mode="linear", antialias=1> (x, , less)  j = Resize <coordinate_transformation_mode="align_corners"> (x, , k)""",
        k=scales(1.5, 0.5), third=np.float32([1 / 3]), small=scales(0.25, 0.25), less=scales(0.5, 0.75),
    ),
    "resizes to the size of another value": case(
        "float[b,2,h,m] x, float[H,n] z",
        """k = Shape <end=2> (x)  l = Shape(z)  p = Concat <axis=0> (k, l)  a = Resize <mode="linear"> (x, , , p)
        c = Resize <coordinate_transformation_mode="asymmetric", nearest_mode="floor"> (x, , , p)  d = Resize(x, , , p)
        f = Resize <mode="linear", coordinate_transformation_mode="align_corners"> (x, , , p)
        g = Resize <mode="linear", coordinate_transformation_mode="pytorch_half_pixel"> (x, , , p)
        o = Shape(x)  q = Mul(o, twice)  j = Resize <mode="linear"> (x, , , q)
        r = Concat <axis=0> (k, i4, i7)  t = Resize <mode="linear"> (x, , , r)  u = Resize <mode="linear", axes=[2,3]> (grid, , , l)""",
        twice=ints(1, 1, 2, 2), grid=(1, 3, 4, 4),
    ),
    "resizes of a live batch, and of other types": case(
        "float[b,2,3,4] x, uint8[1,1,h,m] z",
        """a = Resize <mode="cubic", exclude_outside=1> (x, , k)  c = Resize(z, , k)""",
        k=scales(2, 1.5),
    ),
    "old upsampling": case(
        "float[1,2,h,w] x", 'a = Upsample(x, k)  c = Upsample <mode="linear"> (x, k)', opset=9, k=scales(2, 3)
    ),
    "outputs that are inputs": case("float[e,2] x", "y = Identity(x)  z = Shape(x)  d = Dropout(x)"),
    "Einsum": case("float[b,n,4] x", 'y = Einsum <equation="bik,bjk->bij"> (x, x)'),
    "OneHot": case("int64[b,n] x", "y = OneHot(x, s3, v)", v=np.float32([0, 1])),
    "LRN": case("float[b,5,h,w] x", "y = LRN <size=3> (x)"),
    "LpPool": case("float[1,2,H] x", "y = LpPool <kernel_shape=[2]> (x)  z = GlobalLpPool(x)"),
    "PRelu": case("float[b,3,n] x", "y = PRelu(x, k)", k=(3, 1)),
    "MeanVarianceNormalization": case("float[b,3,H,W] x", "y = MeanVarianceNormalization(x)", tolerance=1e-4),
    "ScatterElements": case("float[H,m] x, int64[1,m] at, float[1,m] u", "y = ScatterElements(x, at, u)"),
    "GridSample": case("float[1,2,H,W] x, float[1,m,3,2] g", "y = GridSample(x, g)"),
    "LayerNormalization": case("float[b,W] x, float[W] g", "y = LayerNormalization(x, g)", tolerance=1e-4),
    "ReduceMean": case("float[3,e] x", "y = ReduceMean(x, i1)"),
    "Attention": case("float[b,2,m,8] q, float[b,2,n,8] k", "y = Attention <is_causal=1> (q, k, k)", opset=23),
    "RMSNormalization": case("float[b,n,8] x", "y = RMSNormalization(x, g)", opset=23, g=(8,)),
}  # fmt: skip

REFUSED = {
    "Slice that goes backward": case("float[n] x", "y = Slice(x, i_1, start, i0, i_1)"),
    "Squeeze without axes": case("float[b,1,3] x", "y = Squeeze(x)"),
    "Resize by 1.234": case("float[1,1,L] x", "y = Resize(x, , k)", k=scales(1.2345)),
    "Resize by a scale that leaves": case("float[1,1,h,w] x", 'y = Resize <mode="linear"> (x, , k)', k=scales(1.5, 1.25)),
    "Resize with exclude_outside": case(
        "float[1,1,h,w] x", 'y = Resize <mode="cubic", exclude_outside=1> (x, , k)', k=scales(2, 2)
    ),
    "Range with a size": case("float[n] x", "k = Size(x)  f = Cast <to=1> (k)  y = Range(half, f, half)"),
    "MaxPool whose window may be larger": case("float[1,2,n] x", "y = MaxPool <kernel_shape=[2], strides=[2]> (x)"),
    "Hardmax of": case("float[b,n] x", "y = Hardmax(x)"),
    "EyeLike on a size": case("float[n,m] x", "y = EyeLike(x)"),
    "Conv on a size": case("float[1,2,W] x, float[3,2,b] k", "y = Conv(x, k)"),
    "Conv with auto_pad": case("float[1,2,n] x", 'y = Conv <strides=[4], auto_pad="SAME_UPPER"> (x, k)', k=np.ones((2, 2, 1), np.float32)),
    "AveragePool with auto_pad": case(
        "float[1,2,n] x", 'y = AveragePool <kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER"> (x)'
    ),
}  # fmt: skip
"""By how each refusal begins."""
