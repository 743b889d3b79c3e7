"""SQL92 filters: what each operator means. These run for every message, so they are compiled."""

from collections.abc import Callable
from typing import Any

from liftmq.broker.filter.sql92_values import NotANumberError

Properties = dict[str, str]
Relation = Callable[[Any, Any], bool]
Reader = Callable[[str], object]


class Evaluator:
    """A part of an expression. A condition has three values: True, False and None."""

    def value(self, properties: Properties) -> object:
        """None stands for NULL."""
        raise NotImplementedError

    def holds(self, properties: Properties) -> bool:
        """Whether a message passes. It never raises."""
        try:
            return self.value(properties) is True
        except NotANumberError:
            return False


class Constant(Evaluator):
    def __init__(self, constant: object) -> None:
        self._constant = constant

    def value(self, properties: Properties) -> object:
        return self._constant


class Named(Evaluator):
    def __init__(self, name: str) -> None:
        self._name = name

    def value(self, properties: Properties) -> object:
        return properties.get(self._name)


class NeverTrue(Evaluator):
    """A property that stands where a condition should."""

    def __init__(self, subject: Evaluator) -> None:
        self._subject = subject

    def value(self, properties: Properties) -> object:
        return None if self._subject.value(properties) is None else False


class Inverted(Evaluator):
    def __init__(self, condition: Evaluator) -> None:
        self._condition = condition

    def value(self, properties: Properties) -> object:
        truth = self._condition.value(properties)
        return None if truth is None else not truth


class Chain(Evaluator):
    """OR is decided by its first TRUE, and AND by its first FALSE."""

    def __init__(self, conditions: list[Evaluator], decided_by: bool) -> None:
        self._conditions = conditions
        self._decided_by = decided_by

    def value(self, properties: Properties) -> object:
        has_null = False
        for condition in self._conditions:
            truth = condition.value(properties)
            if truth is None:
                has_null = True
            elif (truth is True) == self._decided_by:
                return truth
        return None if has_null else not self._decided_by


class IsNull(Evaluator):
    """Here and below, `wanted` is False for the operator's form with NOT."""

    def __init__(self, subject: Evaluator, wanted: bool) -> None:
        self._subject = subject
        self._wanted = wanted

    def value(self, properties: Properties) -> object:
        return (self._subject.value(properties) is None) == self._wanted


class OneOf(Evaluator):
    def __init__(self, subject: Evaluator, choices: set[str], wanted: bool) -> None:
        self._subject = subject
        self._choices = choices
        self._wanted = wanted

    def value(self, properties: Properties) -> object:
        text = self._subject.value(properties)
        return None if text is None else (text in self._choices) == self._wanted


class Search(Evaluator):
    def __init__(self, subject: Evaluator, found: Relation, pattern: str, wanted: bool) -> None:
        self._subject = subject
        self._found = found
        self._pattern = pattern
        self._wanted = wanted

    def value(self, properties: Properties) -> object:
        if self._pattern == "":
            return False
        text = self._subject.value(properties)
        return isinstance(text, str) and self._found(text, self._pattern) == self._wanted


class Comparison:
    """A relation between two values. A side that has a reader is text, which is read as that type first."""

    def __init__(self, read_left: Reader | None, relation: Relation, read_right: Reader | None) -> None:
        self._read_left: Any = read_left
        self._relation = relation
        self._read_right: Any = read_right

    def holds(self, left: object, right: object) -> bool:
        if self._read_left is not None:
            left = self._read_left(left)
        if self._read_right is not None:
            right = self._read_right(right)
        return self._relation(left, right)


class Equality(Evaluator):
    def __init__(self, left: Evaluator, equal: Comparison, right: Evaluator, wanted: bool) -> None:
        self._left = left
        self._equal = equal
        self._right = right
        self._wanted = wanted

    def value(self, properties: Properties) -> object:
        left, right = self._left.value(properties), self._right.value(properties)
        # RocketMQ is lopsided here: only a NULL on the left alone makes the result NULL.
        if right is None:
            return (left is None) == self._wanted
        return None if left is None else self._equal.holds(left, right) == self._wanted


class Ordering(Evaluator):
    def __init__(self, left: Evaluator, order: Comparison, right: Evaluator) -> None:
        self._left = left
        self._order = order
        self._right = right

    def value(self, properties: Properties) -> object:
        left, right = self._left.value(properties), self._right.value(properties)
        return None if left is None or right is None else self._order.holds(left, right)
