"""YAML text to nodes, in steps, so that a long file of access rules does not keep the loop.

Nodes keep their line, and their text as typed: a secret such as 00123 stays what it is.
"""

from collections.abc import Generator
from typing import Final, cast

import yaml

MAX_DEPTH: Final = 32

_NOT_VALID: Final = (
    "this is not valid YAML: check the indentation and the space after each colon, "
    "and put quotes round a value that starts with punctuation"
)


class LineError(Exception):
    """A mistake in a file. `place` is where it is, or else the number of its line."""

    def __init__(self, place: yaml.Node | yaml.Event | int, cause: str) -> None:
        if not isinstance(place, int):
            place = place.start_mark.line + 1 if place.start_mark else 1
        super().__init__(f"line {place}: {cause}")


def compose(text: str) -> Generator[None, None, yaml.Node | None]:
    """Yields after each event. Returns None for a text with no document."""
    try:
        return (yield from _compose(text))
    except yaml.YAMLError as error:
        raise LineError(*_syntax_error(error, text)) from None


def _compose(text: str) -> Generator[None, None, yaml.Node | None]:
    documents = yaml.SequenceNode("", [])
    unfinished: list[tuple[yaml.Node, str | None]] = [(documents, None)]  # Each with its anchor.
    anchored: dict[str | None, yaml.Node] = {}
    for event in yaml.parse(text, yaml.BaseLoader):
        yield
        node: yaml.Node
        start, end = cast(yaml.Mark, event.start_mark), cast(yaml.Mark, event.end_mark)
        if isinstance(event, yaml.CollectionStartEvent):
            if len(unfinished) > MAX_DEPTH:
                raise LineError(event, "this is nested too deeply")
            kind = yaml.MappingNode if isinstance(event, yaml.MappingStartEvent) else yaml.SequenceNode
            unfinished.append((kind("", [], start), event.anchor))
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            node, anchor = unfinished.pop()
            if isinstance(node, yaml.MappingNode):
                node.value = yield from _pairs(node.value)
        elif isinstance(event, yaml.ScalarEvent):
            node = yaml.ScalarNode("", event.value, start, end, event.style)
            anchor = event.anchor
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchored:
                raise LineError(event, _NOT_VALID)
            node, anchor = anchored[event.anchor], None
        else:
            continue
        anchored[anchor] = node
        unfinished[-1][0].value.append(node)
    if len(documents.value) > 1:
        raise LineError(documents.value[1], "a second document begins here: remove the `---` before it")
    return documents.value[0] if documents.value else None


def _pairs(nodes: list[yaml.Node]) -> Generator[None, None, list[tuple[yaml.Node, yaml.Node]]]:
    """With what `<<` merges in. A mapping's own keys prevail, and then the earlier of those merged."""
    pairs = []
    merged: list[yaml.Node] = []
    for key, value in zip(nodes[::2], nodes[1::2], strict=True):
        if key.value == "<<":
            merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
        else:
            pairs.append((key, value))
    taken = {key.value for key, _ in pairs if isinstance(key, yaml.ScalarNode)}
    for mapping in merged:
        if not isinstance(mapping, yaml.MappingNode):
            raise LineError(mapping, "`<<` takes only `key: value` lines, or an alias of such")
        for key, value in mapping.value:
            yield
            if not isinstance(key, yaml.ScalarNode):
                raise LineError(key, "a key must be a single value")
            if key.value not in taken:
                taken.add(key.value)
                pairs.append((key, value))
    return pairs


def _syntax_error(error: yaml.YAMLError, text: str) -> tuple[int, str]:
    """The line and the cause, in our own words, because PyYAML's quote the file."""
    if isinstance(error, yaml.reader.ReaderError):
        line = text.count("\n", 0, error.position) + 1
        return line, "there is a control character: save the file as plain UTF-8 text"
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return 1, _NOT_VALID
    mark = error.problem_mark
    if text[mark.index : mark.index + 1] == "\t":
        return mark.line + 1, "there is a tab, and YAML allows only spaces here"
    if error.context_mark is not None and "scanning" in (error.context or ""):
        mark = error.context_mark
    lines = [*text.splitlines(), ""]
    if lines[mark.line].startswith("```"):
        return mark.line + 1, "remove the Markdown code fence"
    for number in (mark.line, mark.line - 1):  # One after a colon makes its line run on into the next.
        if number >= 0 and any(each.isspace() and not each.isascii() for each in lines[number]):
            return number + 1, "there is a no-break or full-width space: type an ordinary one"
    return mark.line + 1, _NOT_VALID
