"""Top-k's CuTe kernels, in three families: `team`, `block` and `large`.

`team` and `block` serve k up to 4096. Both make one full pass over a row, and neither can overflow
a buffer: if too many elements pass a filter, the kernel filters again within the same launch.

`team` serves k up to 24 on rows of up to 2048, and k up to 32 on rows of up to 512. A kernel is
compiled for each team size, and for each power of two of elements in a lane. `block` serves the
rest, with one kernel for each dtype and direction, and another for rows that are strided:

1. `groups` cuts the row into groups of adjacent elements, and keeps only each group's best.
2. A histogram of those gives a threshold that a little more than k groups pass.
3. `candidates` reads these groups again, and lists their elements that pass the same threshold. If
   good elements cluster and too many pass, a histogram of the elements raises the threshold.
4. `ranking` puts the list in order.

`policy/topk/plan.py` chooses the rows, the threads and the size of a group at launch.
"""
