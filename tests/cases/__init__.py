"""The table of ops that the tests of rules, sharding and export walk."""

import pytest

from tests.cases.bits import BIT_CASES
from tests.cases.encoding import ENCODING_CASES
from tests.cases.linear import LINEAR_CASES
from tests.cases.sparse import PROCEDURAL_CASES, SPARSE_CASES
from tests.cases.templates import TEMPLATE_CASES

CASES = SPARSE_CASES + PROCEDURAL_CASES + ENCODING_CASES + LINEAR_CASES + BIT_CASES + TEMPLATE_CASES


def for_cases(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


every_case = for_cases(CASES)
