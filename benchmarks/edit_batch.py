"""Install many facts, in one edit or several, and score the stored files with an outside scorer.

    python -m benchmarks.edit_batch MODEL FACTS --work DIR --scorer SCRIPT [--edits N] [--finetune LAYER RATE]

The scorer is called as `SCRIPT BASE_DIR EDITED_DIR FACTS --first N --skip N`, and prints JSON. Without one, the scores
are those of `surgery eval`.
"""

import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.easyedit_peer import time_easyedit
from benchmarks.edit_setup import create_parser, open_warm_model, print_figures, read_cases, score_directory, time_edit
from benchmarks.localised_finetuning import fine_tune


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--edits", type=int, default=1, help="split the facts over this many edits")
    parser.add_argument("--scorer", type=Path)
    parser.add_argument("--finetune", type=float, nargs=2, help="time localised fine-tuning at this layer and rate")
    parser.add_argument("--peer", type=Path, help="an EasyEdit checkout, to time its MEMIT in the same run")
    parser.add_argument("--peer-facts", type=int, default=3)
    parser.add_argument("--corpus", type=Path, help="text for EasyEdit's C")
    args = parser.parse_args()
    cases, (tracked_model, statistics_seconds) = read_cases(args), open_warm_model(args)
    facts = [case.fact for case in cases]

    size, durations, refused = -(-len(facts) // args.edits), [], []
    for start in range(0, len(facts), size):
        result, seconds = time_edit(tracked_model, facts[start : start + size], method=args.method)
        durations.append(round(seconds, 2))
        if not result.record:
            refused.append({"first_fact": start, "reasons": result.verdict.list_reasons()})
    print_figures(statistics_seconds=statistics_seconds, seconds=durations, refused=refused, **result.verdict.figures)
    tracked_model.ledger.verify().require()

    with tempfile.TemporaryDirectory() as scratch:
        base, fine_tuned = tracked_model.ledger.checkout(Path(scratch) / "base", 0), Path(scratch) / "fine-tuned"
        if args.finetune:
            seconds = fine_tune(base, fine_tuned, facts, int(args.finetune[0]), args.finetune[1])
            scores = score_directory(args, base, fine_tuned) if args.scorer else {}
            print_figures(
                finetuning_seconds=round(seconds, 1), ours_over_it=round(sum(durations) / seconds, 2), **scores
            )
        if args.peer:
            peer = time_easyedit(args.peer, base, facts[: args.peer_facts], "memit", corpus=args.corpus, tokens=8000)
            ratio = peer.seconds_per_fact * len(facts) / sum(durations)
            print_figures(peer_seconds_per_fact=round(peer.seconds_per_fact, 2), ratio=round(ratio, 1))
        print_figures(
            **score_directory(args, base, args.work) if args.scorer else asdict(tracked_model.evaluate(cases))
        )


if __name__ == "__main__":
    main()
