"""Two-loss weighters with the interface of Addie Foote's PD-loss-balancing 0.2.1."""

from setpoint.weighters._base import FixedLossWeighter, LossWeighter
from setpoint.weighters._pd import PDLossWeighter, PLossWeighter

__all__ = ["FixedLossWeighter", "LossWeighter", "PDLossWeighter", "PLossWeighter"]
