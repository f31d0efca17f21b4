"""The C functions of `hook.cpp`, loaded from verified bytes."""

from __future__ import annotations

import ctypes
from ctypes import PYFUNCTYPE, c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64
from ctypes import c_void_p as pointer
from typing import TYPE_CHECKING, Any

from dsl_kernels.cache import Entry
from dsl_kernels.runtime import compat
from dsl_kernels.runtime.compiling.scratch import load_library

# The type of each function's result, and then those of its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "kernel_type": (pointer,),
    "name_of_type_info": (pointer,),
    "new_counter": (pointer,),
    "new_table": (pointer, c_size_t),
    "open_questions": (pointer, pointer),
    "set_mode": (None, pointer, c_int),
    "bypass_this_thread": (None, c_bool),
    "forget": (None, pointer, c_bool),
    "size": (c_size_t, pointer, c_bool),
    "lookups": (c_size_t, pointer),
    "take_question": (c_bool, pointer, pointer),
    "answer": (None, pointer, pointer, pointer),
    "scalar_type": (c_int, c_char_p),
    "new_backward": (pointer, c_char_p, c_uint64),
    "attach": (*[pointer] * 4, c_char_p, c_int, c_uint64, c_uint64, c_char_p, c_uint),
    "detach": (None, pointer),
}
# pybind11 hands an object's address only to code that was built for the same C++ library.
_CPP_ABI = b"system_libstdcpp_gxx_abi_1xxx_use_cxx11_abi_1"


class Library:
    """The loaded native hook. Its functions hold the GIL: they are quick, and `attach` needs it."""

    def __init__(self, entry: Entry) -> None:
        """Raises OSError if the library does not load on this host."""
        code = load_library(entry.payload, ctypes.PyDLL)
        for name, types in _FUNCTIONS.items():
            setattr(self, name, PYFUNCTYPE(*types)((f"dsl_{name}", code)))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def address_of(self, kernel: Any) -> int:
        """The address of the C++ object inside what `torch.library.get_kernel` returns."""
        capsule = _python("PyCapsule_New", ctypes.py_object, pointer, pointer, pointer)
        name_of = _python("PyCapsule_GetName", pointer, ctypes.py_object)
        content = _python("PyCapsule_GetPointer", pointer, ctypes.py_object, pointer)
        wanted = capsule(self.kernel_type(), self.name_of_type_info(), None)
        found = compat.cpp_object_of(kernel, _CPP_ABI, wanted, b"raw_pointer_ephemeral")
        if found is None:
            raise OSError("this PyTorch was built for another C++ library")
        address: int = content(found, name_of(found))
        return address


def _python(name: str, *types: Any) -> Any:
    """A function of Python's C API, with its own prototype.

    The attributes of `ctypes.pythonapi` are shared by all its users, so we must not set their
    types.
    """
    return PYFUNCTYPE(*types)((name, ctypes.pythonapi))
