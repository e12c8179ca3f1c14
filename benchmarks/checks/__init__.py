"""Evidence for the checker: its corpus, a survey of two libraries, and its cost."""
