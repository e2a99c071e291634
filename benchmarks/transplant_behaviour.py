"""Provenance isn't equivalence: three certified transplants, what each does to the logits, and their rollback.

python -m benchmarks.transplant_behaviour HuggingFaceTB/SmolLM2-135M HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import os
import tempfile
from pathlib import Path

import ledger
import surgery
from tests.checksums import hash_files


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a directory or a Hub id")
    parser.add_argument("donor", help="another of the same shape")
    parser.add_argument("--layer", type=int, default=15)
    arguments = parser.parse_args()
    steps = {
        "permute the neurons": {"op": "permute", "seed": 0},
        "permute the up-projection alone": {"op": "permute", "seed": 0, "only": "*.up_proj.*"},
        "take the donor's layer": {"op": "layer", "from": "donor"},
    }
    with tempfile.TemporaryDirectory() as work_directory:
        os.environ["LEDGER_HOME"] = str(Path(work_directory, "home"))
        repository = ledger.init(Path(work_directory, "model"), arguments.model)
        before = hash_files(repository.folder)
        for name, step in steps.items():
            recipe = {"donors": {"donor": arguments.donor}, "steps": [step | {"layers": arguments.layer}]}
            result, comparison = surgery.assemble(repository.folder, recipe), surgery.compare(repository.folder)
            repository.rollback()
            if hash_files(repository.folder) != before:
                raise SystemExit(f"the rollback of {name!r} didn't give the same files")
            print(f"{name}: {result.count('certified')} of {len(result.tensors)} certified. {comparison}")
        deep = repository.verify(deep=True, donors=[arguments.donor]).require().deep
        print(
            f"Files identical again. {deep['certificates']} certificates verified, {len(deep['unchecked'])} unchecked."
        )


if __name__ == "__main__":
    main()
