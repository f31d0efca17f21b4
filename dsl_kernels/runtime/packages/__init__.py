"""AOTInductor packages that hold our kernels, and run with no Python.

Each call that our kernels serve becomes a call of one C function, which is linked into the model's
own library. That function repeats the policy's arithmetic on the sizes, as the native hook does.

    build.py      the whole job, from an exported program to a file
    calls.py      finds the calls in the program, and puts the C function in their place
    sizes.py      the sizes that a call may have when the package runs
    brackets.py      traces the policy over those sizes
    source.py     writes the brackets and the kernels as C++
    serve.h       the C function, with `tensors.h` for PyTorch's C interface
    libraries.h   loads the kernels, and the libraries that they need
"""
