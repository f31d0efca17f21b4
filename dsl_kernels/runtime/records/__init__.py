"""Derives what runs from an op's launch record.

traced_calls   the stand-ins for a call's arguments that a record is written over
tracing        numbers that note what is done with them, so that a record holds for many sizes
launcher       the Python launch
node           the autograd node
frames         what those two share: a record's values, numbered
writing        the checks before a kernel writes to a caller's tensor
modes          launching under a selective checkpoint or a FLOP counter
"""
