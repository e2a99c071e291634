"""Run two checkpoints on the same tokens, and reduce the difference of their logits to three metrics."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import ledger
from ledger import Refused, UsageError, track_progress
from surgery.architectures.config import get_context_length
from surgery.data.tokenization import TextEncoder, Tokens
from surgery.data.vocabulary import label_checkpoints
from surgery.evaluation.divergence import compare_logits
from surgery.models.loading import load_model, load_tokenizer
from surgery.models.revision import LoadedRevision
from surgery.runtime.acceleration import use_fast_kernels
from surgery.runtime.devices import CPU, require_float32
from surgery.runtime.sequences.batching import pad_rows, split_batches

_BATCH_TOKENS = 512


def measure_divergence(
    first: ledger.Donor, second: ledger.Donor, prompts: Sequence[str], hosts_only: bool
) -> tuple[float, float, float, int]:
    """The mean KL divergence, the largest logit error, the top-1 agreement, and the number of tokens."""
    require_float32(CPU)
    first_label, second_label = label_checkpoints(first, second)
    model, tokenizer, loaded = _load_checkpoint(first, hosts_only)
    encoder = TextEncoder(tokenizer)
    encoded = (encoder.prefix_tokens + row for row in encoder.encode_texts(prompts))
    rows = sorted(filter(None, encoded), key=len, reverse=True)
    if not (token_count := sum(map(len, rows))):
        raise UsageError("the prompts have no tokens")
    first_logits: Iterable[Tensor] = _compute_logits(model, rows, first_label)
    # Whichever is smaller stays in memory: the first model, or all of its logits.
    if token_count * len(tokenizer) <= model.num_parameters():
        first_logits = list(first_logits)
        del model
    else:
        loaded = None
    if loaded and second.record and second.folder == first.folder:
        loaded.move_to(second.record)
        second_model = loaded.model
    else:
        del loaded
        second_model = _load_checkpoint(second, hosts_only)[0]
    kl_sum, max_error, agreement_count = 0.0, 0.0, 0
    with track_progress("Comparing", token_count) as advance:
        for expected, actual in zip(first_logits, _compute_logits(second_model, rows, second_label), strict=True):
            if expected.shape != actual.shape:
                raise UsageError(
                    f"the vocabularies differ: {first_label} gives {expected.shape[1]:,} logits, "
                    f"and {second_label} gives {actual.shape[1]:,}"
                )
            kl, errors, agreements = compare_logits(expected, actual)
            kl_sum, max_error = kl_sum + float(kl.sum()), max(max_error, float(errors.max()))
            agreement_count += int(agreements.sum())
            advance(len(expected))
    return kl_sum / token_count, max_error, agreement_count / token_count, token_count


def _load_checkpoint(checkpoint: ledger.Donor, hosts_only: bool) -> tuple[Any, Any, LoadedRevision | None]:
    if checkpoint.record:
        repository = ledger.open(checkpoint.folder)
        if not hosts_only:
            loaded = LoadedRevision(repository, checkpoint.record, "cpu")
            return loaded.model, loaded.tokenizer, loaded
        if repository.head.state != checkpoint.record.state:
            with TemporaryDirectory() as temporary_directory:
                directory = repository.checkout(Path(temporary_directory, "model"), checkpoint.record)
                return load_model(directory), load_tokenizer(directory), None
    return load_model(checkpoint.folder), load_tokenizer(checkpoint.folder), None


def _compute_logits(model: Any, rows: Sequence[Tokens], label: str) -> Iterator[Tensor]:
    """[tokens, vocabulary] for each batch of `rows`, which are sorted longest first."""
    if len(rows[0]) > (context_length := get_context_length(model.config)):
        raise UsageError(f"a prompt takes {len(rows[0]):,} tokens, and {label} reads {context_length:,}")
    if max(map(max, rows)) >= model.config.get_text_config().vocab_size:
        raise UsageError(f"the tokenizer gives a token that {label} has no embedding for")
    for batch in split_batches(rows, _BATCH_TOKENS):
        tokens, mask = pad_rows(rows[batch])
        with torch.no_grad(), use_fast_kernels(model):
            logits = model(input_ids=tokens, attention_mask=mask.long(), use_cache=False).logits[mask]
        if not logits.isfinite().all():
            raise Refused(f"{label} gives logits that aren't finite, so there is nothing to compare")
        yield logits
