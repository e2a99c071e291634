"""The assembler's own check: a model rebuilt from itself must be certified throughout and behave identically."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import ledger
from ledger import Displayable, Refused, StrPath, count_bits, format_count, is_index, list_checkpoint
from surgery.architectures.tensor_names import get_vocabulary_role
from surgery.evaluation.comparison import compare_checkpoints, parse_criteria
from surgery.transplant.assembler import assemble, reserve_temporary_model
from surgery.transplant.draft import Draft

_EXACT_CRITERIA = parse_criteria(["kl < 1e-6", "max_logit_error <= 0", "top1_agreement >= 1"])


@dataclass(frozen=True)
class Calibration(Displayable):
    """The result of `calibrate`.

    Attributes:
        names: The number of stored tensors, plus one for an output head that is tied and so isn't stored.
        already_equal: The control: the number of tensors that the target had before their copy.
        kl, max_logit_error, top1_agreement, prompts: As in `Comparison`.
    """

    names: int
    tensors: int
    certified: int
    already_equal: int
    kl: float
    max_logit_error: float
    top1_agreement: float
    prompts: int
    verified: bool

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        return (
            f"{self.certified:,} of {format_count(self.tensors, 'stored tensor')} certified "
            f"({format_count(self.names, 'name')}), "
            f"and {self.already_equal:,} matched before their copy.\n"
            f"KL {self.kl:.3g}, largest logit error {self.max_logit_error:.3g}, top-1 agreement "
            f"{self.top1_agreement:.4g} over {format_count(self.prompts, 'prompt')}. "
            "The chain and its certificates verify."
        )


def calibrate(folder: StrPath, prompts: Sequence[str] | None = None) -> Calibration:
    """Rebuild a model from itself, in a temporary directory whose tensors start with other values.

    Args:
        folder: A directory, which needn't be tracked and isn't changed, or a Hub id.
        prompts: The texts to compare the two models on. By default ten built-in ones.

    Returns:
        The counts of tensors, and the comparison.

    Raises:
        Refused: A tensor isn't certified or matched before its copy, or the rebuilt model's logits differ.
    """
    donor = ledger.Donor(folder)
    draft, tensor_count = Draft(donor), len(donor.tensor_specs)
    recipe = {"donors": {"original": donor.folder}, "steps": [{"op": "copy", "from": "original", "tensors": "*"}]}
    with reserve_temporary_model() as target:
        _write_placeholder_model(draft, target)
        repository = ledger.init(target, thin=True)
        result = assemble(target, recipe)
        certified_count, equal_count = result.count("certified"), result.count("already_equal")
        empty_count = sum(not count_bits(spec.dtype, spec.shape) for spec in donor.tensor_specs.values())
        if equal_count > empty_count or certified_count + equal_count != tensor_count:
            raise Refused(
                f"of {tensor_count} tensors, {certified_count} were certified and {equal_count} matched beforehand"
            )
        deep = repository.verify(deep=True, donors=[donor.folder]).require().deep or {}
        if deep["certificates"] != certified_count:
            raise Refused(f"only {deep['certificates']} of {certified_count} certificates could be checked again")
        comparison = compare_checkpoints(donor, ledger.Donor(target), prompts, hosts_only=True).require(_EXACT_CRITERIA)
    name_count = tensor_count + bool(draft.tied_embedding and not draft.tied_head)
    metrics = comparison.kl, comparison.max_logit_error, comparison.top1_agreement
    return Calibration(name_count, tensor_count, certified_count, equal_count, *metrics, comparison.prompts, True)


def _write_placeholder_model(draft: Draft, target: Path) -> None:
    """The model's files without its weights. Each tensor is a non-zero marker followed by zeros."""
    donor = draft.donor
    headers, weight_files = list_checkpoint(donor.folder).headers, {spec.file for spec in donor.tensor_specs.values()}
    index_files = [path for path in donor.files if is_index(path) and "model.safetensors" not in weight_files]
    for path in (*donor.companions, *index_files, *weight_files):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        if (header := headers.get(path)) is None:
            (target / path).write_bytes(donor.read_file(path))
            continue
        with (target / path).open("wb") as file:
            file.write(header.raw)
            for name, location in header.locations.items():
                # An output head that equalled the embedding would be detected as tied.
                marker = b"<<<<" if get_vocabulary_role(name) == "head" and name != draft.tied_head else b";;;;"
                file.seek(location.start)
                file.write(marker[: location.size])
            file.truncate(len(header.raw) + sum(location.size for location in header.locations.values()))
