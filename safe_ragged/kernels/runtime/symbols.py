"""Integers whose arithmetic is written down as Python, so that it can be redone for other sizes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch


class Arithmetic:
    """Statements that compute `Symbol`s from `inputs`, and return None if a comparison comes out otherwise."""

    def __init__(self) -> None:
        self.inputs: list[str] = []
        self.statements: list[str] = []
        self._numbers: dict[str, Symbol] = {}

    def input(self, value: int) -> Any:
        self.inputs.append(name := f"i{len(self.inputs)}")
        return Symbol(self, name, value)

    def number(self, expression: str, value: int) -> Symbol:
        if expression not in self._numbers:
            self._numbers[expression] = Symbol(self, f"n{len(self._numbers)}", value)
            self.statements.append(f"{self._numbers[expression]} = {expression}")
        return self._numbers[expression]

    def decide(self, condition: str, outcome: bool) -> bool:
        statement = f"if {'not ' * outcome}{condition}: return None"
        if statement not in self.statements:
            self.statements.append(statement)
        return outcome


def value_of(number: Any) -> Any:
    """The present value of a number. A launcher that branched on it would be replayed wrongly."""
    return number.value if type(number) is Symbol else number


def _operation(template: str, function: Callable[[int, int], Any], swapped: bool = False) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if type(other) not in (int, Symbol):
            if isinstance(other, (int, float)):  # Python would answer `==` with False
                raise NotImplementedError(f"an operation on a size and a {type(other).__name__} is not recorded")
            return NotImplemented
        left, right = (other, self) if swapped else (self, other)
        result, expression = function(value_of(left), value_of(right)), template.format(left, right)
        if all(type(number) is int or number.is_fixed for number in (left, right)):
            return result
        if type(result) is not bool:
            return self.arithmetic.number(expression, result)
        if function is operator.eq and result and type(other) is int:
            self.is_fixed = True
        return self.arithmetic.decide(expression, result)

    return method


class Symbol:
    """A size that is known now, and may be another at a replay. Its `repr` is its source code.

    Each comparison narrows the sizes that a recording serves, and `int` leaves only one. So a launcher takes
    `torch.sym_min` and `torch.sym_max` of what follows the token count, which compare nothing.
    """

    def __init__(self, arithmetic: Arithmetic, name: str, value: int) -> None:
        self.arithmetic, self.name, self.value, self.is_fixed = arithmetic, name, value, False

    def __repr__(self) -> str:
        return str(self.value) if self.is_fixed else self.name

    __add__, __radd__ = _operation("{} + {}", operator.add), _operation("{} + {}", operator.add, True)
    __sub__, __rsub__ = _operation("{} - {}", operator.sub), _operation("{} - {}", operator.sub, True)
    __mul__, __rmul__ = _operation("{} * {}", operator.mul), _operation("{} * {}", operator.mul, True)
    __floordiv__ = _operation("{} // {}", operator.floordiv)
    __rfloordiv__ = _operation("{} // {}", operator.floordiv, True)
    __mod__ = _operation("{} % {}", operator.mod)
    __lt__, __le__ = _operation("{} < {}", operator.lt), _operation("{} <= {}", operator.le)
    __gt__, __ge__ = _operation("{} > {}", operator.gt), _operation("{} >= {}", operator.ge)
    __eq__ = _operation("{} == {}", operator.eq)
    _smaller, _larger = _operation("{0} if {0} < {1} else {1}", min), _operation("{0} if {0} > {1} else {1}", max)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.__eq__(self.value)
        return self.value

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function not in (torch.sym_min, torch.sym_max):
            return NotImplemented
        symbol, other = args if type(args[0]) is Symbol else reversed(args)
        return symbol._smaller(other) if function is torch.sym_min else symbol._larger(other)
