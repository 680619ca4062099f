"""Holds a model to its samples while it runs other versions of its kernels."""

from collections.abc import Mapping

from trimfleet.agent.workers.versions.turns import Entrants, lineups
from trimfleet.compiler.check.checking import Check
from trimfleet.compiler.check.reference import MismatchError
from trimfleet.runtime.native import NativeModel
from trimfleet.runtime.versions import VersionedModel


def wrong_versions(
    model: NativeModel, check: Check, threads: int, entrants: Entrants
) -> set[tuple[str, int]]:
    """Each as its symbol and its number. Versions are tried together, and if that fails, alone."""
    versioned, wrong = VersionedModel(model, threads), set[tuple[str, int]]()

    def is_right(lineup: Mapping[str, int]) -> bool:
        versioned.use(lineup)
        try:
            check.every_sample(versioned.run)
        except MismatchError:
            return False
        return True

    for lineup in lineups(entrants)[1:]:
        if is_right(lineup):
            continue
        innocent = {symbol: n for symbol, n in lineup.items() if is_right({symbol: n})}
        wrong |= lineup.items() - (innocent.items() if is_right(innocent) else set())
    return wrong


def check_delivered(model: NativeModel, check: Check, threads: int) -> None:
    """Raises unless every version that the manifest lists is right."""
    listed = {symbol: range(len(each.kept)) for symbol, each in model.manifest.versions.items()}
    if wrong := wrong_versions(model, check, threads, listed):
        symbol, version = min(wrong)
        raise MismatchError(f"the model's outputs are wrong with version {version} of {symbol}")
