"""The real bugs that measure the checker. Do not read them, or run them, while changing it."""

from benchmarks.checks.real._bug import bugs_in
from benchmarks.checks.real.set_aside import embeddings, generation, language, policies, vision

BUGS = bugs_in(embeddings, generation, language, policies, vision)
