"""Makes unchanged PyTorch code faster with GPU kernels written in the CuTe DSL."""
