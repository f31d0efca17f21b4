"""The tile of the Hopper GEMM, which buffers and schedules are sized by."""

ROWS, COLUMNS, DEPTH = 128, 256, 64
