"""SoftAdapt."""

from setpoint.objective.rules._dwa import DWA


class SoftAdapt(DWA):
    """Give more weight to the terms that fell least in the last step.

    From Heydari, Thompson and Mehmood, "SoftAdapt: Techniques for Adaptive Loss Weighting of Neural
    Networks with Multi-Part Loss Functions" (arXiv:1912.12355), in the form of NVIDIA's Modulus:
    `w = N * softmax(L(t) / L(t - 1) / temperature)`. The paper takes the difference of the losses,
    which has their units; this ratio has none, and makes the rule `DWA` with a period of one step.

    Args:
        period: The number of optimizer steps that each `L` is a mean over.
        temperature: Higher values keep the weights closer to 1. It is the paper's `1 / beta`.
        start: The step at which the terms switch on.
    """

    kind = "SoftAdapt"

    def __init__(self, *, period: int = 1, temperature: float = 1.0, start: int = 0) -> None:
        super().__init__(period=period, temperature=temperature, start=start)
