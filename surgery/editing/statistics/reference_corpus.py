"""Reference text, on which an edit should change nothing. It comes from a corpus, or the model generates it."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor

from ledger import UsageError, track_progress
from surgery.data.tokenization import TextEncoder, Tokens
from surgery.runtime.runner import ModelRunner
from surgery.runtime.sampling import Sampler, generate_tokens

TEXT_LENGTH = 32
HELD_OUT_TEXTS = 16
# More than enough for the most tokens that can be asked for. The rest of a longer file is left unread.
MAX_CHARACTERS = 64_000_000

# Each is followed by a random capitalised word. Edits disturb names first, so the text should be full of them.
_NAME_PREFIXES = (
    "|||The|From the encyclopedia:|In 1987,|History\n\nThe|According to|Biography\n\n|It was the first time that"
    "|During the war, the|The album was recorded with|He later moved to|She studied under|The species was described by"
    "|The film stars|Critics praised|The road passes through|Last week,|After the season,"
)
# Half of the texts are plain prose, at a lower temperature. It has the dates and well-known names of real text.
_PROSE_PREFIXES = (
    "{} was a|{} is a|History\n\nThe {}|From the encyclopedia\n\n{}|Early life and career\n\n{}|The {} was|In 19|In 18"
    "|By the end of the|The first|Background\nThe|Reception\nThe|During the|After the|The Battle of|Career\nIn|Born in"
    "|The album|The ship|The species|The town of|The season|The film|According to|On 1"
)
_PROSE_TEMPERATURE = 0.8


@dataclass(frozen=True)
class ReferenceCorpus:
    """Texts of TEXT_LENGTH tokens. The gate's are held out from everything that an edit is fitted on."""

    training_texts: list[Tokens]
    held_out_texts: list[Tokens]
    names: list[str]
    held_out_names: list[str]

    @classmethod
    def split(cls, texts: Sequence[Sequence[int]], encoder: TextEncoder) -> "ReferenceCorpus":
        rows = [tuple(text) for text in texts]
        training_texts, held_out_texts = rows[HELD_OUT_TEXTS:], rows[:HELD_OUT_TEXTS]
        names = _extract_names(training_texts[:512], encoder)
        return cls(training_texts, held_out_texts, names[1::2], names[::2])

    def build_key_rows(self, encoder: TextEncoder) -> list[Tokens]:
        """The rows that C is measured on.

        Half of the training text is concatenated, since keys depend on position. Random names are added, since the
        rare tokens that names consist of are the likeliest to be taken for a subject. So are single tokens, since
        real text can start with any, and a disturbed first position harms all that follows.
        """
        prefix, limit = encoder.prefix_tokens, encoder.context_length
        half, group_size = len(self.training_texts) // 2, max(1, min(8, (limit - len(prefix)) // TEXT_LENGTH))
        long_texts = [
            sum(self.training_texts[i : i + group_size], ()) for i in range(half, len(self.training_texts), group_size)
        ]
        names = [
            row[:TEXT_LENGTH] for row in encoder.encode_texts(_create_name_lists(encoder, len(self.training_texts)))
        ]
        single_tokens = [(token,) for row in self.training_texts for token in row[TEXT_LENGTH // 2 :: TEXT_LENGTH // 4]]
        return [prefix + row for row in self.training_texts[:half] + long_texts + names + single_tokens]


def read_corpus(path: str) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"can't read the corpus {path} as UTF-8 text: {error}") from None
    if not text.strip() or "\0" in text:
        raise UsageError(f"the corpus {path} is empty, or isn't UTF-8 text")
    return text


def collect_texts(runner: ModelRunner, encoder: TextEncoder, corpus: str | None, tokens: int) -> Tensor:
    """[texts, TEXT_LENGTH] tokens in random order. Where a corpus falls short, the model's samples make up the rest."""
    count, rng = tokens // TEXT_LENGTH + HELD_OUT_TEXTS, random.Random(0)
    texts = _sample_excerpts(corpus, encoder, count, rng) if corpus else []
    if len(texts) < count:
        texts += _generate_texts(runner, encoder, count - len(texts), rng)
    rng.shuffle(texts)
    return torch.tensor(texts, dtype=torch.int32)


def _sample_excerpts(corpus: str, encoder: TextEncoder, count: int, rng: random.Random) -> list[Tokens]:
    passages = re.findall(r"(?s).{1,1000}\S{0,40}", corpus)
    sampled = rng.sample(passages, min(count, len(passages)))
    windows = (
        ids[i : i + TEXT_LENGTH]
        for ids in encoder.encode_texts(sampled)
        for i in range(0, len(ids) - TEXT_LENGTH + 1, TEXT_LENGTH)
    )
    # A repeated passage would put the gate's text among the training texts.
    return list(dict.fromkeys(windows))[:count]


def _generate_texts(runner: ModelRunner, encoder: TextEncoder, count: int, rng: random.Random) -> list[Tokens]:
    words = _list_capitalised_words(encoder)
    name_prefixes = [f"{prefix} {{}}".replace("\n ", "\n").lstrip() for prefix in _NAME_PREFIXES.split("|")]
    # An output layer is often padded with rows that are no token.
    bias = torch.zeros(runner.adapter.config.vocab_size, device=runner.device)
    bias[len(encoder.tokenizer) :] = bias[[token for token in encoder.special_tokens if token < len(bias)]] = -torch.inf
    styles = (name_prefixes, 1.0, count // 2), (_PROSE_PREFIXES.split("|"), _PROSE_TEMPERATURE, count - count // 2)
    texts: list[Tokens] = []
    with track_progress("Writing reference text (once for this model)", count) as advance:
        for seed, (templates, temperature, text_count) in enumerate(styles):
            prefixes = encoder.encode_texts(
                [rng.choice(templates).format(rng.choice(words)) for _ in range(text_count)]
            )
            continuations = generate_tokens(
                runner,
                [encoder.prefix_tokens + prefix for prefix in prefixes],
                TEXT_LENGTH,
                lambda index, tokens, prefixes=prefixes: len(prefixes[index]) + len(tokens) >= TEXT_LENGTH,  # type: ignore[misc]
                Sampler(temperature, seed=seed, logit_bias=lambda _: bias),
            )
            texts += [(prefix + rest)[:TEXT_LENGTH] for prefix, rest in zip(prefixes, continuations, strict=True)]
            advance(text_count)
    return texts


def _list_capitalised_words(encoder: TextEncoder) -> list[str]:
    vocabulary = encoder.tokenizer.get_vocab()
    words = sorted({match[1] for token in vocabulary if (match := re.fullmatch(r"[Ġ▁]([A-Z][a-z]+)", token))})
    return words or ["A"]


def _create_name_lists(encoder: TextEncoder, count: int) -> list[str]:
    words, rng = _list_capitalised_words(encoder), random.Random(0)
    endings = sorted(token for token in encoder.tokenizer.get_vocab() if re.fullmatch("[a-z]{1,5}", token)) or ["a"]

    def create_name() -> str:
        parts = ([rng.choice(words), *rng.choices(endings, k=rng.choice((0, 0, 1, 1, 2)))] for _ in range(3))
        return " ".join("".join(part) for part in islice(parts, rng.choice((1, 2, 2, 3))))

    return [
        f"{create_name()}{rng.choice((',', '.', ' and', ' of', ' is'))} {create_name()}, {create_name()}"
        for _ in range(count)
    ]


def _extract_names(texts: Sequence[Tokens], encoder: TextEncoder) -> list[str]:
    """Runs of capitalised words, or words of the vocabulary where the text has too few of those."""
    decoded = "\n".join(encoder.tokenizer.batch_decode([list(text) for text in texts]))
    names = list(dict.fromkeys(re.findall(r"(?<=[a-z,] )[A-Z][a-z]+(?: [A-Z][a-z]+){1,2}\b", decoded)))
    if len(names) < 64:
        words, rng = _list_capitalised_words(encoder), random.Random(0)
        names += [f"{rng.choice(words)} {rng.choice(words)}" for _ in range(64)]
    return names
