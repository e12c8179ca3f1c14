"""The experiments, in one file for each kind of fault."""
