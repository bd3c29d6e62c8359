"""Reading the words of a command line into options.

tyro writes the help. The words are read here, because a refusal must be one plain line in a
cluster's log, and because `--resume` and the workload files need to know which flags were given.
"""

import dataclasses
import difflib
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, TypeVar

import tyro

from ppo_atari.config.flags import TrainingFlags
from ppo_atari.config.options import Option, Options, describe, flag
from ppo_atari.errors import Refused
from ppo_atari.util.validation import validated

OptionsT = TypeVar("OptionsT", bound=Options)

_TRUE_WORDS = ("true", "t", "yes", "y", "on", "1")
_FALSE_WORDS = ("false", "f", "no", "n", "off", "0")
TRUTH = dict.fromkeys(_TRUE_WORDS, True) | dict.fromkeys(_FALSE_WORDS, False)


def parse(options: type[OptionsT], words: Sequence[str], command: str) -> OptionsT:
    show_help_if_asked(options, words, command)
    return options(**read(options, words))


def show_help_if_asked(options: type[Options], words: Sequence[str], command: str) -> None:
    if "--help" not in words and "-h" not in words:
        return
    declared = options.declaration()
    # Where the default is no plain value, the flag's help explains it, so tyro's hint is removed.
    no_hint = tyro.conf.arg(help_behavior_hint="")
    fields_without_hint = []
    for field in dataclasses.fields(declared):
        if field.default in (None, (), dataclasses.MISSING):
            fields_without_hint.append((field.name, Annotated[field.type, no_hint], field.default))
    shown = dataclasses.make_dataclass(
        command,
        fields_without_hint,
        bases=(declared,),
        namespace={"__doc__": declared.__doc__},
        frozen=True,
        kw_only=True,
    )
    tyro.cli(shown, args=["--help"], prog=command, config=(tyro.conf.DisallowNone,))


def read(
    options: type[Options], words: Sequence[str], others: list[str] | None = None
) -> dict[str, Any]:
    """Return the values that the words give, by field name. A later flag replaces an earlier one.

    Flags that belong to no field are refused, or added to `others` with their values. So are the
    words before the first flag, such as a program's name.
    """
    known = describe(options).values()
    positionals = deque(option for option in known if option.positional)
    flags = {option.label: option for option in known if not option.positional}
    switches = [option for option in flags.values() if option.type is bool]
    negations = {flag(f"no_{switch.name}"): switch for switch in switches}
    # CleanRL's commands have `--cuda False`. In any other command such a word may be a folder.
    switches_take_values = issubclass(options.declaration(), TrainingFlags)

    given: dict[str, Any] = {}
    remaining = deque(words)
    while remaining:
        word = remaining.popleft()
        name, equals_sign, attached = word.partition("=")
        name = name.replace("_", "-")
        if name in flags:
            option = flags[name]
            texts = [attached] if equals_sign else []
            if option.type is bool:
                given[option.name] = _take_switch(option, texts, remaining, switches_take_values)
            else:
                given[option.name] = _take_values(option, texts, remaining)
        elif name in negations and not equals_sign:
            given[negations[name].name] = False
        elif positionals and not word.startswith("--"):
            option = positionals[0]
            if option.several:
                earlier = given.get(option.name, ())
                given[option.name] = option.checked([*earlier, word])
            else:
                given[option.name] = option.checked(word)
                positionals.popleft()
        elif others is not None and (word.startswith("--") or not given):
            others.append(word)
            while _next_is_a_value(remaining):
                others.append(remaining.popleft())
        else:
            raise _unknown(word, name, [*flags, *negations])
    if positionals and positionals[0].name not in given:
        raise Refused(f"{positionals[0].label} is missing: see --help")
    return given


def refuse_if_unknown(options: type[Options], word: str) -> None:
    """Refuse a word that is neither a flag of these options nor the --no- form of one."""
    labels = [option.label for option in describe(options).values()]
    name = word.replace("_", "-")
    if name.replace("--no-", "--", 1) not in labels:
        raise _unknown(word, name, labels)


def to_words(values: Mapping[str, Any]) -> list[str]:
    """Return the words that `read` turns back into these values."""
    return [f"{flag(name)}={value}" for name, value in values.items()]


def _next_is_a_value(remaining: deque[str]) -> bool:
    return bool(remaining) and not remaining[0].startswith("--")


def _take_switch(option: Option, texts: list[str], remaining: deque[str], takes_value: bool) -> Any:
    """Return a switch's value: True, unless the text after its `=` or the next word gives one."""
    if texts:
        text = texts[0]
    elif takes_value and remaining and remaining[0].lower() in TRUTH:
        text = remaining.popleft()
    else:
        return True
    if option.optional and text == "None":
        return None
    return option.checked(TRUTH.get(text.lower(), text))


def _take_values(option: Option, texts: list[str], remaining: deque[str]) -> Any:
    """Return a flag's value, from any text after its `=` and from the words that follow it."""
    while _next_is_a_value(remaining) and (option.several or not texts):
        texts.append(remaining.popleft())
    if not texts:
        raise Refused(f"{option.label} needs a value: see --help")
    if option.several:
        items = ",".join(texts).split(",")  # Commas and spaces both separate values.
        return option.checked([_convert(option, item) for item in items])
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
    longer = [label for label in flags if label.startswith(f"{name}-")]
    close = longer or difflib.get_close_matches(name, flags, n=1)
    advice = f"try {' or '.join(close)}" if close else "see --help"
    return Refused(f"{word!r} is not a flag: {advice}")
