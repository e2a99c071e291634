"""What a model's vocabulary and embeddings say about words: which are similar, and which carry content."""

import functools
import random
import re
from dataclasses import replace

import torch
from torch import Tensor

from ledger import UsageError
from surgery.data.facts import Fact, Phrase
from surgery.data.tokenization import TextEncoder
from surgery.runtime.numerics.kernels import multiply_float32

MAX_WORDS, SIMILAR_WORDS = 32_000, 8
# The principal directions encode how frequent a word is, and would make `the` similar to everything.
FREQUENCY_DIRECTIONS = 8
REPLACEMENT_PROBABILITY = 0.5
# Tokenizers number their merges by frequency, so the first words of a vocabulary are its function words.
FUNCTION_WORDS = 300
# Questions are rare in a tokenizer's training text, so these come later.
QUESTION_WORDS = frozenset(["what", "which", "who", "whom", "whose", "where", "when", "why", "how", "does", "did"])
_STEM_LENGTH = 4
_BLOCK_WORDS = 2048


def split_words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


class Lexicon:
    def __init__(self, encoder: TextEncoder, embeddings: Tensor) -> None:
        self._encoder, self._embeddings = encoder, embeddings
        vocabulary = encoder.tokenizer.get_vocab()
        tokens = sorted(token for text, token in vocabulary.items() if text.startswith(("Ġ", "▁")))
        texts = encoder.tokenizer.batch_decode([[token] for token in tokens]) if tokens else []
        words = {token: text.strip() for token, text in zip(tokens, texts, strict=True) if text.strip().isalpha()}
        self._tokens, self._words = list(words)[:MAX_WORDS], list(words.values())[:MAX_WORDS]
        self._ranks = {word: rank for rank, word in reversed(list(enumerate(self._words)))}
        function_count = min(FUNCTION_WORDS, len(self._words) // 10)
        self._function_words = QUESTION_WORDS | {word.lower() for word in self._words[:function_count]}
        self.frequent_words = [word for word in self._words[: 3 * FUNCTION_WORDS] if word.islower()] or ["a"]
        self._neighbours: dict[str, list[str]] = {}

    def is_content_word(self, word: str) -> bool:
        return word.lower() not in self._function_words

    def get_keywords(self, text: str) -> set[str]:
        """The stems of the content words in `text`."""
        return {word[:_STEM_LENGTH] for word in split_words(text) if len(word) > 2 and self.is_content_word(word)}

    def find_rarest_word(self, text: str) -> str:
        """The word that is latest in the vocabulary, or the longest that isn't in it. Empty if `text` has no word."""
        words = re.findall(r"\w+", text)
        return max(words, key=lambda word: self._ranks.get(word.lower(), MAX_WORDS + len(word)), default="")

    def find_similar_words(self, word: str) -> list[str]:
        """The words in the same letter case whose embeddings are nearest. Empty unless `word` is one token."""
        if word not in self._neighbours and word in self._ranks and len(self._words) > SIMILAR_WORDS:
            similarity = multiply_float32(self._vectors[self._ranks[word], None].float(), self._vectors)[0]
            nearest = (self._words[rank] for rank in similarity.topk(min(64, len(similarity))).indices.tolist())
            same_case = [other for other in nearest if len(other) > 2 and other.islower() == word.islower()]
            self._neighbours[word] = [other for other in same_case if other != word][:SIMILAR_WORDS]
        return self._neighbours.get(word, [])

    def replace_word(self, word: str, rng: random.Random) -> str:
        """`word`, or at random a similar one."""
        return rng.choice(self.find_similar_words(word) or [word]) if rng.random() < REPLACEMENT_PROBABILITY else word

    def replace_words(self, phrase: Phrase, rng: random.Random) -> Phrase:
        """`phrase` with some of the longer lower-case words outside its subject replaced by similar ones."""

        def replace_match(match: re.Match[str]) -> str:
            return self.replace_word(match[0], rng) if match[0].islower() else match[0]

        before, after = (
            re.sub(r"(?<= )[^\W\d_]{4,}", replace_match, text)
            for text in (phrase.text[: phrase.start], phrase.text[phrase.end :])
        )
        subject = phrase.text[phrase.start : phrase.end]
        return Phrase(before + subject + after, len(before), len(before) + len(subject))

    def infer_subject(self, fact: Fact) -> Fact:
        """`fact` with a subject: its longest name or number, or else its rarest word, if every wording has that."""
        if fact.subject is not None:
            return fact
        names: list[str] = []
        start = None
        for match in re.finditer(r"[^\W_]+(?:[-.][^\W_]+)*", fact.prompt):
            # Every sentence starts with a capital, so there a name must also be rare in lower case.
            is_common = match.start() == 0 and (not self.is_content_word(match[0]) or match[0].lower() in self._ranks)
            if (match[0][0].isupper() or match[0][0].isdigit()) and not is_common:
                if start is not None and fact.prompt[start + len(names[-1]) : match.start()] == " ":
                    names[-1] = fact.prompt[start : match.end()]
                else:
                    names, start = [*names, match[0]], match.start()
        subject = max(reversed(names), key=lambda name: name.count(" "), default=self.find_rarest_word(fact.prompt))
        try:
            return replace(fact, subject=subject)
        except UsageError:
            return fact

    @functools.cached_property
    def _vectors(self) -> Tensor:
        """[words, hidden], in float16 and computed in blocks, since in float32 they may take half a gigabyte."""
        blocks = torch.tensor(self._tokens, device=self._embeddings.device).split(_BLOCK_WORDS)
        mean = torch.stack([self._embeddings[block].float().sum(0) for block in blocks]).sum(0) / len(self._tokens)
        covariance = mean.new_zeros(len(mean), len(mean))
        for block in blocks:
            covariance.addmm_((centered := self._embeddings[block] - mean).T, centered)
        directions = torch.linalg.eigh(covariance)[1][:, -FREQUENCY_DIRECTIONS:]
        vectors = mean.new_empty(len(self._tokens), len(mean), dtype=torch.float16)
        for block, rows in zip(blocks, vectors.split(_BLOCK_WORDS), strict=True):
            centered = self._embeddings[block] - mean
            rows.copy_(torch.nn.functional.normalize(centered - centered @ directions @ directions.T))
        return vectors
