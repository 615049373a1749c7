import numpy as np

from conformance.judge import judge
from conformance.judge.norms import Length
from conformance.results.finding import Place
from conformance.tensors.tensor import from_array


def message(sigma):
    observed, expected = from_array(np.array([1.5])), from_array(np.array([1.0]))
    return judge(observed, expected, Length(sigma), Place("gradient", "w")).finding().message


def test_a_difference_is_a_multiple_of_the_spread_only_where_there_is_one():
    assert message(0.01) == "off by 0.5 of its size, or 50 times its spread"
    assert message(0.0) == message(np.nan) == "off by 0.5 of its size, where it has to be exact"
