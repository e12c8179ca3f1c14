"""A regular package, so that a `tests` which some wheel installs (MONAI 1.5) cannot shadow it."""
