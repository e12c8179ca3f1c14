"""Bugs in the losses of public projects, each beside the fix that the project took or accepted.

A model wrote each loss anew from the linked thread and, where it could be read, the project's
source. It keeps the project's arguments and leaves out options that do not touch the bug. The same
model labelled the causes. Bugs were collected before the checker ran on any of them.

A bug stays in `set_aside`, which is for measuring only, until it has been looked at. Then it moves
to `development`. Whoever changes the checker reads and runs `development` alone.
"""
