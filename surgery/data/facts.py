"""What an edit is asked to install and to keep, as text: facts, controls and scoring cases."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ledger import UsageError
from surgery.data.validation import report_invalid_rows

PLACEHOLDER = "{}"
MAX_CHARACTERS = 10_000
_CLOSING_PUNCTUATION = " ?!.:\uff1f\uff01\u3002\uff1a"

# Scripts written without spaces between words: Thai, Lao, Myanmar, Khmer, Chinese, Japanese and their punctuation.
_UNSPACED_SCRIPT = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u312f\u31f0-\u9fff\uff00-\uff9f\U00020000-\U0003ffff]"
)


class Phrase(NamedTuple):
    """A prompt in which `text[start:end]` is the subject."""

    text: str
    start: int
    end: int

    def with_subject(self, subject: str) -> "Phrase":
        """The same prompt about another subject."""
        return Phrase(self.text[: self.start] + subject + self.text[self.end :], self.start, self.start + len(subject))

    @property
    def is_whole_word(self) -> bool:
        """Whether the subject is a whole word there, or in a script that doesn't show where words end."""
        adjacent = self.text[self.start - 1 : self.start], self.text[self.end : self.end + 1]
        return not any(map(is_word_character, adjacent))


@dataclass(frozen=True)
class Fact:
    """After an edit, `prompt` and each of `wordings` continue with `target`.

    Attributes:
        prompt: The text that leads up to the target. `{}` in it is replaced by the subject.
        subject: What the prompt is about, or None. It is at `{}`, or else at its last occurrence as a whole word.
        target: The answer. Without a subject, pass it by keyword: `Fact(prompt, target=...)`.
        wordings: Other prompts for the same fact, treated as `prompt` is.
        phrases: The prompt and then the wordings, each with the subject's span. Without a subject, the span is the
            whole text up to its closing punctuation.

    Raises:
        UsageError: A text is empty, too long or not valid Unicode, or the subject isn't in a prompt.
    """

    prompt: str
    subject: str | None = None
    target: str = ""
    wordings: Sequence[str] = ()
    phrases: tuple[Phrase, ...] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if self.target == "":
            raise UsageError("the target is empty: write Fact(prompt, subject, target) or Fact(prompt, target=...)")
        subject = None if self.subject is None else _compose(_validate_text("subject", self.subject))
        target = _compose(_validate_text("target", self.target))
        wordings = [self.wordings] if isinstance(self.wordings, str) else self.wordings
        typed = [_locate_subject(_validate_text("prompt", self.prompt), subject)]
        typed += [_locate_subject(_validate_text("wording", wording), subject) for wording in wordings]
        # Composed and decomposed accents tokenise differently. The edit has to hold for the prompt as it was typed,
        # and for the composed form that a keyboard gives.
        phrases = dict.fromkeys(typed + [_compose_phrase(phrase) for phrase in typed])
        prompt, *others = (phrase.text for phrase in typed)
        values = {"prompt": prompt, "subject": subject, "target": target, "wordings": tuple(others)}
        for name, value in (values | {"phrases": tuple(phrases)}).items():
            object.__setattr__(self, name, value)

    @property
    def key(self) -> str:
        """Equal for facts with the same prompt, so that the newer replaces the older."""
        return normalize_prompt(self.prompt)

    @property
    def topic(self) -> str:
        """The subject or, without one, the text of the prompt's span."""
        text, start, end = self.phrases[0]
        return self.subject or text[start:end]

    def as_row(self) -> dict[str, Any]:
        """JSON values from which `Fact(**row)` makes an equal fact."""
        marked = {phrase.text: _mark_subject(phrase, self.subject) for phrase in reversed(self.phrases)}
        wordings = [marked[wording] for wording in self.wordings]
        return {"prompt": marked[self.prompt], "subject": self.subject, "target": self.target, "wordings": wordings}


@dataclass(frozen=True)
class Control:
    """A prompt whose answer an edit must not change. Raises `UsageError` if either text is empty or too long."""

    prompt: str
    answer: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "prompt", _validate_text("prompt", self.prompt))
        object.__setattr__(self, "answer", _compose(_validate_text("answer", self.answer)))


class Neighbour(NamedTuple):
    """A prompt about something else, with its true answer where the data set gives one."""

    prompt: str
    answer: str | None


@dataclass(frozen=True)
class Case:
    """A fact with the prompts that score it. Editors take the fact alone."""

    fact: Fact
    old_answer: str | None = None
    paraphrases: tuple[str, ...] = ()
    neighbours: tuple[Neighbour, ...] = ()


def is_word_character(character: str) -> bool:
    """Whether it is a letter or a digit of a script that puts spaces between words."""
    return character.isalnum() and not _UNSPACED_SCRIPT.search(character)


def normalize_prompt(prompt: str) -> str:
    """Equal for prompts that differ only in spacing, or in how their accents are encoded."""
    return " ".join(_compose(prompt).split())


def format_continuation(prompt: str, answer: str) -> str:
    """`answer` as it follows `prompt` in running text: after a space, unless the script or a bracket takes none."""
    answer, last_character = answer.strip(), prompt[-1:] or " "
    is_unspaced = (
        last_character.isspace()
        or unicodedata.category(last_character) in ("Ps", "Pi")
        or _UNSPACED_SCRIPT.search(last_character + answer[:1])
    )
    return answer if is_unspaced else " " + answer


def find_conflicts(numbered_facts: Iterable[tuple[int, Fact]], source: str = "") -> dict[int, str]:
    """By row number, a message for every fact that gives a prompt a different target than another fact does."""
    rows_by_prompt: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for number, fact in numbered_facts:
        for phrase in fact.phrases:
            rows_by_prompt[normalize_prompt(phrase.text)][fact.target].append(number)
    problems: dict[int, str] = {}
    for prompt, rows_by_target in rows_by_prompt.items():
        if len(rows_by_target) > 1:
            first, second = (f"{target!r} ({source}row {rows[0]})" for target, rows in [*rows_by_target.items()][:2])
            message = f"{prompt!r} has two targets: {first} and {second}"
            problems |= {number: message for rows in rows_by_target.values() for number in rows}
    return problems


def require_consistent_targets(facts: Sequence[Fact]) -> None:
    """Raise `InvalidRows` if any prompt has two targets."""
    report_invalid_rows(find_conflicts(enumerate(facts, 1)), len(facts))


def _validate_text(name: str, text: object) -> str:
    if not isinstance(text, str):
        raise UsageError(f"the {name} must be text, not {type(text).__name__}")
    if not text.strip():
        raise UsageError(f"the {name} is empty")
    if len(text) > MAX_CHARACTERS:
        raise UsageError(f"the {name} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
    if re.search("[\ud800-\udfff]", text):
        raise UsageError(f"the {name} isn't valid Unicode: {text!r}")
    return text.strip()


def _compose(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def _compose_phrase(phrase: Phrase) -> Phrase:
    text, start, end = phrase
    return Phrase(_compose(text), len(_compose(text[:start])), len(_compose(text[:end])))


def _mark_subject(phrase: Phrase, subject: str | None) -> str:
    with suppress(UsageError):
        if _locate_subject(phrase.text, subject) == phrase:
            return phrase.text
    return phrase.with_subject(PLACEHOLDER).text


def _locate_subject(text: str, subject: str | None) -> Phrase:
    if subject is None:
        if PLACEHOLDER in text:
            raise UsageError(f"{text!r} has {PLACEHOLDER}, and there is no subject to put there")
        return Phrase(text, 0, len(text.rstrip(_CLOSING_PUNCTUATION)) or len(text))
    if text.count(PLACEHOLDER) > 1:
        raise UsageError(f"{text!r} has more than one {PLACEHOLDER}: keep the one that stands for the subject")
    if (offset := text.find(PLACEHOLDER)) >= 0:
        return Phrase(text, offset, offset + len(PLACEHOLDER)).with_subject(subject)

    # Compare decomposed and in one case, remembering which character of the text each folded character came from.
    folded_characters = [_fold_character(character) for character in text]
    source_indices = [index for index, folded in enumerate(folded_characters) for _ in folded]
    haystack, needle = "".join(folded_characters), "".join(map(_fold_character, subject))
    matches, offset = [], haystack.find(needle)
    while offset >= 0:
        end_offset = offset + len(needle)
        # A match that ends before a combining accent is a different word.
        if end_offset == len(haystack) or not unicodedata.combining(haystack[end_offset]):
            matches.append(Phrase(text, source_indices[offset], source_indices[end_offset - 1] + 1))
        offset = haystack.find(needle, offset + 1)

    def rank(phrase: Phrase) -> tuple[bool, bool, int]:
        _, start, end = phrase
        whole_word = not (text[start - 1 : start].isalnum() or text[end : end + 1].isalnum())
        return whole_word, _compose(text[start:end]) == subject, start

    # Part of a word counts, for inflections and unspaced scripts, but only in the subject's own case: no Ada in Canada.
    if not (matches := [phrase for phrase in matches if any(rank(phrase)[:2])]):
        raise UsageError(
            f"the subject {subject!r} isn't in {text!r}: write it there, or put {PLACEHOLDER} in its place"
        )
    return max(matches, key=rank)


def _fold_character(character: str) -> str:
    return " " if character.isspace() else unicodedata.normalize("NFD", character.casefold())
