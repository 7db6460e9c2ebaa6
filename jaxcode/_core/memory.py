"""Limits on memory that are the same on every device, in numbers of 4 or 8 bytes.

Those that differ between devices are in `device`.
"""

# A temporary array that is built a piece at a time: large enough to hide the loop around it.
BLOCK_NUMBERS = 2**22
# What may be held for a whole call merely to save time, such as rows on the device: 64 MB.
CACHE_NUMBERS = 2**24
# A sample that stands in for all the rows, or a model that is fitted to one: 256 MB.
SAMPLE_NUMBERS = 2**26
# The largest array that a method may need, 1 GB. Past it, the input is refused at once.
MOST_NUMBERS = 2**28
