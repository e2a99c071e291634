"""The audit report: one HTML page that needs no network and runs no script."""

from collections import Counter
from datetime import UTC, datetime
from functools import cache
from pathlib import Path

import jinja2
from jinja2.runtime import Context

from ledger.core.changes import format_label, format_provenance
from ledger.core.records import format_extent
from ledger.core.trials import parse_trials
from ledger.operations.diff.comparison import diff_revisions
from ledger.operations.queries import format_metrics, read_log
from ledger.operations.verification import Report
from ledger.report import sections
from ledger.report.change_map import build_change_map
from ledger.report.lineage.graph import list_drawn_inputs
from ledger.report.lineage.tracing import trace_lineage
from ledger.report.privacy import redact_paths
from ledger.transaction.session import Session
from ledger.utils.durable import write_file
from ledger.utils.text import escape_text, format_count, format_size

MAX_PAGE_SIZE = 2_000_000
_ROW_LIMITS = (1000, 700, 500, 350, 250, 120, 60, 30, 10, 1)
"""Every list and text on the page is bounded by a multiple of its row limit: the first one at which it fits."""


def write_report(session: Session, verdict: Report, path: Path, include_facts: bool, include_authors: bool) -> None:
    """Render the history of `session`, which `verdict` verified, to `path`."""
    records, lineage, state = read_log(session, None), list(session.history.iter_lineage()), session.state
    diff, origins = diff_revisions(session, 0, None), sections.list_origins(state, lineage)
    context = {
        "name": session.directory.name,
        "now": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "verdict": verdict,
        "records": records,
        "include_authors": include_authors,
        "lineage": trace_lineage(session),
        "in_force": {record.number for record in lineage},
        "pruned": session.history.get_pruned_revisions(),
        "tags": session.history.get_tags(),
        "signers": sections.group_by_signer(records),
        "diff": diff,
        "map": build_change_map(state, diff),
        "edits": sections.list_edits(session, records, include_facts),
        "origin_counts": Counter(origin.record.number for origin in origins).most_common(),
        "trials": parse_trials(records),
        "scan": sections.find_newest_scan(session, records),
    }
    for limit in _ROW_LIMITS:
        page = bytearray()
        for chunk in _load_template().generate(
            context,
            limit=limit,
            shown_changes=sections.select_changes(records[-limit:], 2 * limit),
            origins=sections.group_by_layer(origins[: 2 * limit]),
        ):
            page += chunk.encode()
            if len(page) >= MAX_PAGE_SIZE:
                break
        else:
            return write_file(path, [page])
    raise AssertionError(f"the page exceeds {MAX_PAGE_SIZE} bytes with one row in each list")


@jinja2.pass_context
def _finalize_value(context: Context, value: object) -> object:
    """Escaping stops markup. This stops direction overrides and control characters from disguising text too.

    It also redacts local paths, in whichever value they are.
    """
    if hasattr(value, "__html__"):
        return value
    text, max_length = str(value), 300 + 4 * context["limit"]
    return escape_text(redact_paths(text[:max_length])) + "..." * (len(text) > max_length)


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ledger.report", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_finalize_value,
    )
    environment.filters |= {
        "count": format_count,
        "size": format_size,
        "provenance": format_provenance,
        "extent": format_extent,
        "metrics": format_metrics,
        "label": format_label,
        "drawn_inputs": list_drawn_inputs,
        "figure": lambda value: f"{value:.4g}" if isinstance(value, int | float) else "none",
    }
    return environment.get_template("page.html")
