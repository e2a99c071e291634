"""The trial of a graft: the real donor against noise of the same norm, and against no graft."""

from dataclasses import replace

from torch import Tensor

from ledger import Criterion, UsageError
from surgery.evaluation.metrics import Metric
from surgery.grafts.graft import Graft
from surgery.trials.arms import Arm, Conditions
from surgery.trials.training import Training
from surgery.trials.trial import Trial


def graft_trial(name: str, graft: Graft, training: Training, held_out: Tensor) -> Trial:
    """Build a trial with the arms `none`, `noise` and `real`.

    Args:
        name: The trial's name.
        graft: The graft of the arm `real`.
        training: Run in each arm, after the graft is attached.
        held_out: Token ids [windows, length] on which the loss is measured.

    Returns:
        A trial that passes if `real` has a lower loss than both other arms, over the whole paired interval.

    Raises:
        UsageError: `graft` has no donor or has `noise=True`, or `held_out` shares a window with the training data.
    """
    if graft.donor is None or graft.noise:
        raise UsageError("a graft trial needs a graft with a donor and noise=False: it adds the noise arm itself")
    training_rows = training.data.tolist() if isinstance(training.data, Tensor) else []
    if set(map(tuple, held_out.tolist())) & set(map(tuple, training_rows)):
        raise UsageError("some of the held-out windows are in the training data")
    arms = [Arm.control("none"), Arm.apply("noise", replace(graft, noise=True)), Arm.apply("real", graft)]
    criteria = [Criterion(f"loss[real-{other}].high", "<", 0) for other in ("noise", "none")]
    return Trial(name, arms, [Metric.loss(held_out)], criteria, Conditions(seed=graft.seed, training=training))
