"""What the checks of the lessons accept, and what they say about an incorrect answer."""

import numpy as np
import pytest
import torch
from torch import nn

from ad_companion.app.teaching import IncorrectAnswerError, check, check_function, check_gradients


@pytest.mark.parametrize("answer", [None, ..., 2.01, [2], (2,), "2", np.nan, True, torch.tensor(3.0)])
def test_check_rejects_an_incorrect_answer(answer):
    with pytest.raises(IncorrectAnswerError, match="Hint: think"):
        check(answer, 2, "think")


@pytest.mark.parametrize(
    ("answer", "expected", "message"),
    [
        ([1, 2], 1.5, "is an array of shape (2,), but should be a single value"),
        (1.5, [1, 2], "is a single value, but should be an array of shape (2,)"),
        ([[1, 2], [3, 5]], [[1, 2], [3, 4]], "is 5 at index [1, 1], but should be 4"),
        ((1, None), (1, [2, 3]), "item 1 of the result is missing"),
        (1, (1, 2), "should be a tuple of 2 items"),
        ({"a": "x"}, {"a": "y"}, "item 'a' of the result is 'x', but should be 'y'"),
    ],
)
def test_message_names_the_difference(answer, expected, message):
    with pytest.raises(IncorrectAnswerError) as error:
        check(answer, expected, "think")
    assert message in str(error.value)


def test_answer_that_overwrites_its_argument_cannot_change_the_expected_value():
    def make_case(rng):
        values = rng.normal(size=4)
        return (values,), values

    with pytest.raises(IncorrectAnswerError):
        check_function(lambda values: np.negative(values, out=values), make_case, "think")


class Affine(nn.Linear):
    def __init__(self, compute):
        super().__init__(3, 2)
        nn.init.zeros_(self.bias)
        self.compute = compute

    def forward(self, x):
        return self.compute(x, self.weight, self.bias)


def check_affine(module):
    check_gradients(module, nn.Linear(3, 2), lambda rng: (rng.normal(size=(4, 3)),), "think")


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda x, weight, bias: x @ weight.T, "the output is"),
        (lambda x, weight, bias: x @ weight.T + bias.detach(), "gradient for parameter bias"),
        (lambda x, weight, bias: x.detach() @ weight.T + bias, "gradient for argument 0"),
        (lambda x, weight, bias: (x @ weight.T + bias).numpy(force=True), "gradient for argument 0"),
    ],
)
def test_check_gradients_names_what_differs(compute, message):
    with pytest.raises(IncorrectAnswerError, match=message):
        check_affine(Affine(compute))


def test_check_gradients_accepts_an_equal_module_and_leaves_it_unchanged(capsys):
    module = Affine(lambda x, weight, bias: x @ weight.T + bias)
    weight = module.weight.clone()
    check_affine(module)
    assert capsys.readouterr().out == "Right.\n"
    assert torch.equal(module.weight, weight)
    assert module.training


def test_check_gradients_names_the_expected_parameters():
    with pytest.raises(IncorrectAnswerError, match=r"should be \{'weight': \(2, 3\), 'bias': \(2,\)\}"):
        check_affine(nn.Linear(3, 2, bias=False))
