"""The table of ops that the tests of rules, sharding and export walk."""

import pytest

from tests.cases.bits import BIT_CASES
from tests.cases.encoding import ENCODING_CASES
from tests.cases.linear import LINEAR_CASES
from tests.cases.sparse import PROCEDURAL_CASES, SPARSE_CASES, TREE_CASES
from tests.cases.templates import TEMPLATE_CASES

CASES = SPARSE_CASES + PROCEDURAL_CASES + ENCODING_CASES + LINEAR_CASES + BIT_CASES + TEMPLATE_CASES
CASES += TREE_CASES
# Together they bind every primitive, if their derivatives count.
_NAMES = (
    *("s @ W, prepared", "W @ bool matrices", "delays", "update_on_post", "batch @ low rank"),
    *("batch @ procedural", "float counts", "packed round trip", "delta", "spike_linear"),
    *("binary_linear", "unpack_bits", "spike_templates", "batch @ tree", "adjacent"),
)
ONE_OF_EACH = [{case.name: case for case in CASES}[name] for name in _NAMES]


def for_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_case = for_cases(CASES)
