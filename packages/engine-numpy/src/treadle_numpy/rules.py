"""Step rules, to be chained with `Optimizer`."""

from ._rules import (
    AdaGrad,
    AdaptiveMoments,
    ClipNorm,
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
    "AdaGrad",
    "AdaptiveMoments",
    "ClipNorm",
    "Momentum",
    "Nesterov",
    "RMSProp",
    "Restrict",
    "Scale",
    "Step",
    "StepRule",
    "WeightDecay",
]
