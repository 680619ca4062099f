"""Decides the sizes of a model's inputs, from --shape, --dim, --usual and the sample.

`settling.settle` is the way in. It finds the ranges with `ranging`, and all other sizes with
`fixing`. `inputs` has what the model declares, and `asked` what the caller wants.
"""
