"""Ranks candidates, and drops cold ones, before anyone builds them.

Free of I/O; only `training` needs torch.
"""
