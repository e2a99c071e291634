"""Single edits, each from the base: does it hold after a fresh stock load, and does rollback restore every file?

python -m benchmarks.edit_single MODEL FACTS --work DIR --first 20 --method rome [--peer CHECKOUT]
"""

import statistics
from pathlib import Path

from benchmarks.edit_setup import (
    check_stock_answers,
    create_parser,
    hash_files,
    open_warm_model,
    print_figures,
    read_cases,
    time_edit,
)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--peer", type=Path, help="an EasyEdit checkout, to time its ROME in the same run")
    parser.add_argument("--peer-facts", type=int, default=2)
    args = parser.parse_args()
    facts, (tracked_model, statistics_seconds) = [case.fact for case in read_cases(args)], open_warm_model(args)
    before, seconds, installed, restored = hash_files(args.work), [], 0, 0
    for fact in facts:
        result, elapsed = time_edit(tracked_model, fact, method=args.method)
        seconds.append(elapsed)
        if result.record:
            installed += check_stock_answers(args.work, [(fact.prompt, fact.target)])[0]
            tracked_model.rollback()
        restored += hash_files(args.work) == before
    tracked_model.ledger.verify().require()
    print_figures(
        statistics_seconds=statistics_seconds,
        edits=len(facts),
        installed=installed,
        restored=restored,
        seconds=round(statistics.fmean(seconds), 2),
    )
    if args.peer:
        from benchmarks.easyedit_peer import time_easyedit

        peer = time_easyedit(args.peer, args.work, facts[: args.peer_facts], "rome").seconds_per_fact
        ours = statistics.fmean(seconds[: args.peer_facts])
        print_figures(peer_seconds=round(peer, 2), our_seconds=round(ours, 2), ratio=round(peer / ours, 1))


if __name__ == "__main__":
    main()
