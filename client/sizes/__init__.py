"""Decides the sizes of a model's inputs, from --shape, --dim, --usual and the sample.

`settling.settle` is the way in. It finds the ranges with `ranging`, and all other sizes with
`core.input_shapes`, which agents use too. `asked` has what the caller wants.
"""
