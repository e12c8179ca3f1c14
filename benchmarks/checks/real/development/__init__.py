"""The real bugs that the checker may be developed against."""

from benchmarks.checks.real._bug import bugs_in
from benchmarks.checks.real.development import (
    classification,
    detection,
    embeddings,
    generation,
    language,
    policies,
    regression,
    segmentation,
    self_supervised,
    tokens,
    vision,
)

BUGS = bugs_in(
    classification,
    detection,
    embeddings,
    generation,
    language,
    policies,
    regression,
    segmentation,
    self_supervised,
    tokens,
    vision,
)
