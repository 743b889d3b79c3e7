"""SQL92 filters: what each operator means. Types are worked out here once, leaving closures to run."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any, Final

from liftmq.broker.filter.sql92_values import (
    INT32_LIMIT,
    INT64_LIMIT,
    NotANumberError,
    read_boolean,
    read_double,
    read_int32,
    read_int64,
)
from liftmq.errors import LiftmqError

# Each level costs one Python frame when a message is matched.
MAX_DEPTH: Final = 100

Properties = Mapping[str, str]
# Gives a value of the term's kind, or None for NULL.
Evaluator = Callable[[Properties], Any]
Relation = Callable[[Any, Any], bool]
# What the parser hands to a rule: its terms and tokens, with None for an absent NOT.
Parts = list[Any]


class Sql92Error(LiftmqError):
    """An SQL92 expression cannot be used. The text gives the position and the cause."""


class Kind(Enum):
    """The type of a term. Each value is how an error message names it."""

    PROPERTY = "a property"
    TEXT = "text"
    INT32 = "an integer"
    INT64 = "a long integer"
    DOUBLE = "a decimal"
    BOOLEAN = "a condition"
    NULL = "NULL"
    NO_NUMBER = "a negated non-number"


@dataclass(frozen=True)
class Term:
    """A parsed part of an expression, with the function that evaluates it."""

    kind: Kind
    evaluate: Evaluator
    position: int
    is_literal: bool = False
    depth: int = 0


_NUMBERS: Final = (Kind.INT32, Kind.INT64, Kind.DOUBLE)
_STRINGS: Final = (Kind.PROPERTY, Kind.TEXT)
_READERS: Final[dict[Kind, Callable[[str], object]]] = {
    Kind.INT32: read_int32,
    Kind.INT64: read_int64,
    Kind.DOUBLE: read_double,
    Kind.BOOLEAN: read_boolean,
}
_ORDERINGS: Final[dict[str, Relation]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SEARCHES: Final[dict[str, Relation]] = {
    "CONTAINS": operator.contains,
    "STARTSWITH": str.startswith,
    "ENDSWITH": str.endswith,
}


def refusal(position: int, cause: str) -> Sql92Error:
    return Sql92Error(f"bad SQL92 filter at character {position + 1}: {cause}")


def as_condition(term: Term) -> Evaluator:
    if term.kind in (Kind.BOOLEAN, Kind.NULL):
        return term.evaluate
    if term.kind is not Kind.PROPERTY:
        raise refusal(term.position, f"expected a condition, found {term.kind.value}")
    value_of = term.evaluate
    return lambda properties: None if value_of(properties) is None else False


def as_test(term: Term) -> Callable[[Properties], bool]:
    evaluate = as_condition(term)

    def holds(properties: Properties) -> bool:
        try:
            return evaluate(properties) is True
        except NotANumberError:
            return False

    return holds


class TermBuilder:
    """One method for each rule of the grammar."""

    def name(self, parts: Parts) -> Term:
        name = str(parts[0])
        return Term(Kind.PROPERTY, lambda properties: properties.get(name), parts[0].start_pos)

    def text(self, parts: Parts) -> Term:
        return _literal(Kind.TEXT, _unquote(parts[0]), parts[0].start_pos)

    def integer(self, parts: Parts) -> Term:
        digits = parts[0].rstrip("lL")
        if len(digits) > len(str(INT64_LIMIT)) or int(digits) >= INT64_LIMIT:
            raise refusal(parts[0].start_pos, "the integer does not fit in 64 bits")
        value = int(digits)
        return _literal(Kind.INT32 if value < INT32_LIMIT else Kind.INT64, value, parts[0].start_pos)

    def decimal(self, parts: Parts) -> Term:
        value = float(parts[0])
        if math.isinf(value):
            raise refusal(parts[0].start_pos, "the number does not fit in a double")
        return _literal(Kind.DOUBLE, value, parts[0].start_pos)

    def boolean(self, parts: Parts) -> Term:
        return _literal(Kind.BOOLEAN, parts[0].type == "TRUE", parts[0].start_pos)

    def null(self, parts: Parts) -> Term:
        return _literal(Kind.NULL, None, parts[0].start_pos)

    def minus(self, parts: Parts) -> Term:
        sign, operand = parts
        if operand.kind in (Kind.BOOLEAN, Kind.NULL):
            raise refusal(sign.start_pos, f"a minus sign cannot stand before {operand.kind.value}")
        if operand.kind not in _NUMBERS:
            return Term(Kind.NO_NUMBER, lambda _: None, sign.start_pos)
        value = -operand.evaluate({})
        return Term(operand.kind, lambda _: value, sign.start_pos)

    def negation(self, parts: Parts) -> Term:
        return _condition(_inverted(as_condition(parts[1])), [parts[1]])

    def any_of(self, parts: Parts) -> Term:
        return _condition(_chain([as_condition(term) for term in parts[::2]], decided_by=True), parts[::2])

    def all_of(self, parts: Parts) -> Term:
        return _condition(_chain([as_condition(term) for term in parts[::2]], decided_by=False), parts[::2])

    def equal(self, parts: Parts) -> Term:
        left, sign, right = parts
        for term in (left, right):
            if term.kind is Kind.NULL:
                raise refusal(term.position, "NULL cannot be compared; use IS NULL or IS NOT NULL")
        if left.is_literal and right.is_literal and left.kind is Kind.BOOLEAN is not right.kind:
            raise refusal(right.position, f"TRUE and FALSE cannot be compared with {right.kind.value}")
        return _condition(_equality(left, right, wanted=sign == "="), [left, right])

    def is_null(self, parts: Parts) -> Term:
        value_of, wanted = parts[0].evaluate, parts[2] is None
        return _condition(lambda properties: (value_of(properties) is None) is wanted, [parts[0]])

    def order(self, parts: Parts) -> Term:
        left, sign, right = parts
        return _condition(_ordering(left, _ORDERINGS[str(sign)], right), [left, right])

    def between(self, parts: Parts) -> Term:
        value, negated, _, low, _, high = parts
        bounds = [_ordering(value, operator.ge, low), _ordering(value, operator.le, high)]
        within = _chain(bounds, decided_by=False)
        if not negated and low.is_literal and high.is_literal and low.evaluate({}) > high.evaluate({}):
            raise refusal(low.position, "BETWEEN needs the lower bound first")
        return _condition(_inverted(within) if negated else within, [value])

    def one_of(self, parts: Parts) -> Term:
        subject, negated, _, *texts = parts
        if subject.kind is not Kind.PROPERTY:
            raise refusal(subject.position, f"IN needs a property on its left, not {subject.kind.value}")
        value_of, wanted = subject.evaluate, negated is None
        choices = frozenset(_unquote(text) for text in texts)

        def evaluate(properties: Properties) -> bool | None:
            value = value_of(properties)
            return None if value is None else (value in choices) is wanted

        return _condition(evaluate, [subject])

    def search(self, parts: Parts) -> Term:
        subject, negated, keyword, text = parts
        value_of, wanted = subject.evaluate, negated is None
        found, pattern = _SEARCHES[keyword.type], _unquote(text)

        def evaluate(properties: Properties) -> bool:
            if not pattern:
                return False
            value = value_of(properties)
            return isinstance(value, str) and found(value, pattern) is wanted

        return _condition(evaluate, [subject])


def _unquote(token: str) -> str:
    return token[1:-1].replace("''", "'")


def _literal(kind: Kind, value: object, position: int) -> Term:
    return Term(kind, lambda _: value, position, is_literal=True)


def _condition(evaluate: Evaluator, operands: list[Term]) -> Term:
    deepest = max(operands, key=lambda term: term.depth)
    if deepest.depth >= MAX_DEPTH:
        raise refusal(deepest.position, f"operators nest deeper than {MAX_DEPTH}")
    return Term(Kind.BOOLEAN, evaluate, operands[0].position, depth=deepest.depth + 1)


def _inverted(condition: Evaluator) -> Evaluator:
    def evaluate(properties: Properties) -> bool | None:
        truth = condition(properties)
        return None if truth is None else not truth

    return evaluate


def _chain(conditions: list[Evaluator], decided_by: bool) -> Evaluator:
    """OR is decided by its first TRUE, and AND by its first FALSE."""

    def evaluate(properties: Properties) -> bool | None:
        outcome: bool | None = not decided_by
        for condition in conditions:
            truth: bool | None = condition(properties)
            if truth is None:
                outcome = None
            elif truth is decided_by:
                return decided_by
        return outcome

    return evaluate


def _equality(left: Term, right: Term, wanted: bool) -> Evaluator:
    left_of, right_of, equal = left.evaluate, right.evaluate, _typed(left.kind, operator.eq, right.kind)

    def evaluate(properties: Properties) -> bool | None:
        first, second = left_of(properties), right_of(properties)
        # RocketMQ is lopsided here: only a NULL on the left alone makes the result NULL.
        if second is None:
            return (first is None) is wanted
        return None if first is None else equal(first, second) is wanted

    return evaluate


def _ordering(left: Term, relation: Relation, right: Term) -> Evaluator:
    for term in (left, right):
        if term.kind in (Kind.TEXT, Kind.BOOLEAN, Kind.NULL):
            raise refusal(term.position, f"only numbers and properties have an order, not {term.kind.value}")
    left_of, right_of = left.evaluate, right.evaluate
    if left.kind is right.kind is Kind.PROPERTY:
        holds = _as_doubles(relation)
    else:
        holds = _typed(left.kind, relation, right.kind)

    def evaluate(properties: Properties) -> bool | None:
        first, second = left_of(properties), right_of(properties)
        return None if first is None or second is None else holds(first, second)

    return evaluate


def _as_doubles(relation: Relation) -> Relation:
    return lambda first, second: relation(read_double(first), read_double(second))


def _typed(left: Kind, relation: Relation, right: Kind) -> Relation:
    """Adapt `relation` to values of two kinds: a string is read as the other side's type."""
    if left in _STRINGS and right in _READERS:
        read = _READERS[right]
        return lambda first, second: relation(read(first), second)
    if right in _STRINGS and left in _READERS:
        read = _READERS[left]
        return lambda first, second: relation(first, read(second))
    if (left is Kind.BOOLEAN) != (right is Kind.BOOLEAN):
        return lambda _first, _second: False  # Python alone would say that True equals 1.
    return relation
