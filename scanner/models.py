"""Resolve the `model` argument of `scan` and `trace`: a tracked directory, or an open model."""

import os

import ledger
from ledger import Revision, UsageError
from surgery import TrackedModel
from surgery.toolkit import SINGLE_PROCESS, Device, ProcessGroup

ModelSource = TrackedModel | str | os.PathLike[str]


def resolve_model(
    model: ModelSource, rev: Revision = None, device: Device = None, group: ProcessGroup = SINGLE_PROCESS
) -> TrackedModel:
    if not isinstance(model, TrackedModel):
        return TrackedModel(ledger.open(model), rev, device, group)
    if rev is not None:
        raise UsageError(f"rev={rev!r} needs a directory: an open model already has a revision")
    if device is not None:
        raise UsageError(f"device={device!r} needs a directory: for an open model, pass it to `surgery.open`")
    return model
