"""Command-line words to options.

tyro writes the help. The words are read here, because a refusal must be one plain line in a
cluster's log, and because `--resume` and the workload files need to know which flags were given.
"""

import dataclasses
import difflib
from collections import deque
from collections.abc import Container, Mapping, Sequence
from typing import Annotated, Any, TypeVar

import tyro

from ppo_atari.config.options import Option, Options, describe, flag
from ppo_atari.errors import Refused
from ppo_atari.util.records import validated

OptionsT = TypeVar("OptionsT", bound=Options)

TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


def parse(options: type[OptionsT], words: Sequence[str], command: str) -> OptionsT:
    show_help_if_asked(options, words, command)
    return options(**read(options, words))


def show_help_if_asked(options: type[Options], words: Sequence[str], command: str) -> None:
    if "--help" in words or "-h" in words:
        # A flag's own text says what happens if it is left out, where that is no plain value.
        unhinted = [
            (x.name, Annotated[x.type, tyro.conf.arg(help_behavior_hint="")], x.default)
            for x in dataclasses.fields(options)
            if x.default in (None, (), dataclasses.MISSING)
        ]
        shown = dataclasses.make_dataclass(
            command,
            unhinted,
            bases=(options,),
            namespace={"__doc__": options.__doc__},
            frozen=True,
            kw_only=True,
        )
        tyro.cli(shown, args=["--help"], prog=command, config=(tyro.conf.DisallowNone,))


def read(
    options: type[Options], words: Sequence[str], others: list[str] | None = None
) -> dict[str, Any]:
    """The values that the words give, by field name. A later flag replaces an earlier one.

    Words that belong to no field are refused, or added to `others` if that is given.
    """
    try:
        return _read(options, words, others, TRUTH)
    except _MissingPositional:  # In `report --json 1`, the 1 is the folder.
        return _read(options, words, others, ("true", "false"))


class _MissingPositional(Refused):
    pass


def _read(
    options: type[Options], words: Sequence[str], others: list[str] | None, truths: Container[str]
) -> dict[str, Any]:
    known = describe(options)
    positionals = deque(option for option in known.values() if option.positional)
    flags = {option.label: option for option in known.values() if not option.positional}
    negations = {flag(f"no_{o.name}"): o for o in flags.values() if o.type is bool}
    given: dict[str, Any] = {}
    left = deque(words)
    while left:
        word = left.popleft()
        name, has_value, value = word.partition("=")
        name = name.replace("_", "-")
        if name in flags:
            given[flags[name].name] = _take(flags[name], value if has_value else None, left, truths)
        elif name in negations and not has_value:
            given[negations[name].name] = False
        elif positionals and not word.startswith("--"):
            option = positionals[0] if positionals[0].several else positionals.popleft()
            several = [*given.get(option.name, ()), word]
            given[option.name] = option.checked(several if option.several else word)
        elif others is not None:
            others.append(word)
        else:
            raise _unknown(word, name, [*flags, *negations])
    if positionals and positionals[0].name not in given:
        raise _MissingPositional(f"{positionals[0].label} is missing: see --help")
    return given


def refuse_if_unknown(options: type[Options], word: str) -> None:
    labels = [option.label for option in describe(options).values()]
    if word.replace("_", "-").replace("--no-", "--", 1) not in labels:
        raise _unknown(word, word.replace("_", "-"), labels)


def to_words(values: Mapping[str, Any]) -> list[str]:
    """The words that `read` turns back into these values."""
    return [f"{flag(name)}={value}" for name, value in values.items()]


def _take(option: Option, attached: str | None, left: deque[str], truths: Container[str]) -> Any:
    if option.type is bool:
        if attached is None:
            attached = left.popleft() if left and left[0].lower() in truths else "true"
        if option.optional and attached == "None":
            return None
        return option.checked(TRUTH.get(attached.lower(), attached))
    texts = [] if attached is None else [attached]
    while left and not left[0].startswith("--") and (option.several or not texts):
        texts.append(left.popleft())
    if not texts:
        raise Refused(f"{option.label} needs a value: see --help")
    if option.several:
        return option.checked([_convert(option, one) for text in texts for one in text.split(",")])
    return option.checked(_convert(option, texts[0]))


def _convert(option: Option, text: str) -> Any:
    if option.optional and text == "None":
        return None
    if option.type not in (int, float):
        return text
    try:
        number = float(text)
        validated([number] if option.several else number, option.annotation)
    except ValueError:
        raise option.refusal(text or "''") from None
    return number


def _unknown(word: str, name: str, flags: Sequence[str]) -> Refused:
    if name == "--batch-size":  # CleanRL has it.
        return Refused(f"{name} is derived, as --num-envs x --num-steps: set those instead")
    longer = [one for one in flags if one.startswith(f"{name}-")]
    close = longer or difflib.get_close_matches(name, flags, n=1)
    return Refused(
        f"{word!r} is not a flag: " + (f"try {' or '.join(close)}" if close else "see --help")
    )
