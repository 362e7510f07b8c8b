"""Holds the hazard rules to the passes."""

import re

import pytest

from pallas_kernels.analysis.compiler import hazards
from pallas_kernels.core import chips
from tests.mosaic import small_kernels, tools

pytestmark = pytest.mark.mosaic

_EVERY_CHIP = "v5e v6e 7x"  # The passes know only the generation, so they take v5p for v5e.
# The rules of the other families do not depend on the chip.
_CHIPS = {small_kernels.reshapes: "v5e v6e", small_kernels.dots: _EVERY_CHIP}

# Where the rules differ on purpose: the chips, and a pattern for the kernels' names.
_FLAGGED_BUT_COMPILED = [
    (_EVERY_CHIP, "highest dot of bfloat16"),  # "Bad lhs type" comes from a later pass: jax-ml/jax#21408.
]
_REFUSED_BUT_NOT_FLAGGED = [
    # Newer compilers accept these: see `isDivisible` in Mosaic's tpu_dialect.cc, and JAX's own tests of reshapes.
    (_EVERY_CHIP, "offset by (difference|doubled hint|needless hint|minimum|negation|choice|quotient|remainder)"),
    ("v6e 7x", r"(a column|reshape to \[(32, )?128, 1\]) of (bfloat16|int8)"),
    # Gaps in what narrow types can do. Each release closes some, so they have no rule.
    (_EVERY_CHIP, r"a sum of int8|a roll of (bfloat16|int)|reshape to \[128\] of (bfloat16|int8)"),
]


def is_listed(differences, name, on):
    return any(on in where.split() and re.match(pattern, name) for where, pattern in differences)


@pytest.mark.parametrize(
    ("family", "on"), [(family, on) for family in small_kernels.FAMILIES for on in _CHIPS.get(family, "v5e").split()]
)
def test_the_rules_flag_what_the_passes_refuse(family, on):
    programs = {case.name: tools.traced(case, *case.inputs, on=on) for case in family()}
    wrong = []
    for name, (verdict,) in tools.verdicts(programs, on).items():
        is_flagged = bool(hazards.find((programs[name].eqns[-1],), chips.named(on)))
        compiles = verdict.status == "compiled"
        if verdict.status == "unseen":
            assert "crashed" in verdict.finding.message  # As they do on some masks. That counts as a refusal here.
        if is_listed(_FLAGGED_BUT_COMPILED, name, on):
            is_as_expected = is_flagged and compiles
        elif is_listed(_REFUSED_BUT_NOT_FLAGGED, name, on):
            is_as_expected = not is_flagged and not compiles
        else:
            is_as_expected = is_flagged != compiles
        if not is_as_expected:
            wrong.append(f"{name}: {'flagged' if is_flagged else 'not flagged'}, and {verdict.status}")
    assert not wrong, "\n".join(wrong)
