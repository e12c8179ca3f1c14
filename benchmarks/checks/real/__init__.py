"""Bugs in the losses of public projects, each beside the fix that the project took or accepted.

A model wrote each loss anew from the linked thread and, where it could be read, the project's
source. It keeps the project's arguments and leaves out options that do not touch the bug. The same
model labelled the causes. Bugs were collected before the checker ran on any of them.

At least a third of the bugs are in `set_aside`. They were written apart from the checker, without
reading its source, and taken as searches turned them up. Whoever changes the checker reads
`development` alone, and sees of the others only the totals and the rule that names each. A bug that
has been read measures nothing any more: move it to `development`, and set a new one aside.
"""
