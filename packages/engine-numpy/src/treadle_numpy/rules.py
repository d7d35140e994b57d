"""Step rules, to be chained with `Optimizer`."""

from ._rules import (
    AdaDelta,
    AdaGrad,
    AdaptiveMoments,
    ClipNorm,
    MaxNorm,
    Momentum,
    Nesterov,
    Restrict,
    RMSProp,
    Scale,
    Step,
    StepRule,
    WeightDecay,
)

__all__ = [
    "AdaDelta",
    "AdaGrad",
    "AdaptiveMoments",
    "ClipNorm",
    "MaxNorm",
    "Momentum",
    "Nesterov",
    "RMSProp",
    "Restrict",
    "Scale",
    "Step",
    "StepRule",
    "WeightDecay",
]
