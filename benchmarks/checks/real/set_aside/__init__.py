"""The real bugs that measure the checker. Do not read them while changing it."""

from benchmarks.checks.real._bug import bugs_in
from benchmarks.checks.real.set_aside import (
    audio,
    embeddings,
    generation,
    geometry,
    graphs,
    language,
    policies,
    series,
    vision,
)

BUGS = bugs_in(audio, embeddings, generation, geometry, graphs, language, policies, series, vision)
