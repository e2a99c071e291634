"""Read-only analysis of a tracked model: the neuron catalog, causal tracing, and the instruments.

The API is the names below. Each is imported on first use, so that a command loads only what it needs.
"""

__lazy_modules__ = [
    "scanner.causal.settings",
    "scanner.causal.tracing",
    "scanner.instruments.census",
    "scanner.instruments.experts",
    "scanner.instruments.severance",
    "scanner.instruments.turnover",
    "scanner.neurons.catalog",
    "scanner.neurons.changes",
    "scanner.neurons.probes",
    "scanner.neurons.scan",
    "scanner.neurons.settings",
    "scanner.plots",
]

from scanner.causal.settings import TraceSettings
from scanner.causal.tracing import Trace, trace
from scanner.instruments.census import Census, census
from scanner.instruments.experts import ExpertUsage, experts
from scanner.instruments.severance import SeveranceResult, severance, severed
from scanner.instruments.turnover import Turnover, turnover
from scanner.neurons.catalog import Catalog, load
from scanner.neurons.changes import Changes, diff
from scanner.neurons.probes import Probe, read_probes
from scanner.neurons.scan import scan
from scanner.neurons.settings import Settings
from scanner.plots import plot_catalog, plot_trace

__all__ = [
    "Catalog",
    "Census",
    "Changes",
    "ExpertUsage",
    "Probe",
    "Settings",
    "SeveranceResult",
    "Trace",
    "TraceSettings",
    "Turnover",
    "census",
    "diff",
    "experts",
    "load",
    "plot_catalog",
    "plot_trace",
    "read_probes",
    "scan",
    "severance",
    "severed",
    "trace",
    "turnover",
]
