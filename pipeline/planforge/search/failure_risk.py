"""Which changes make a build fail, from the builds that did and those that did not."""

import numpy as np

from planforge.search.effects import Floats

_SHARE = 0.01  # of the changes that are at fault, until the builds say more
_SHARE_WEIGHT = 100  # in changes
_SPARED = 1e-3  # the chance that a build gets away with a faulty change
_UNPROVOKED = 0.01  # the chance that one fails without any
_ITERATIONS = 12


def hazards(failed: Floats, spared: Floats) -> Floats:
    """Each change's part in minus the logarithm of the chance that a build does not fail.

    A row says which changes a build made. The blame is shared out by belief propagation.
    """
    cleared = np.log(_SPARED) * spared.sum(0)
    blame, share = np.zeros_like(failed), _SHARE
    for _ in range(_ITERATIONS):
        odds = np.log(share) + cleared + blame.sum(0)
        elsewhere = failed * np.logaddexp(0, odds - blame)
        others_sound = np.exp(elsewhere - elsewhere.sum(1, keepdims=True))
        blame = (blame - failed * np.log1p((_UNPROVOKED - 1) * others_sound)) / 2
        hazard: Floats = np.logaddexp(0, odds)
        share = (_SHARE * _SHARE_WEIGHT - np.expm1(-hazard).sum()) / (_SHARE_WEIGHT + len(odds))
    return hazard
