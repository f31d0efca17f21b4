"""The shared libraries of this process, as a backtrace sees them."""

import ctypes


def library_paths():
    paths = []

    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.POINTER(ctypes.c_char_p), ctypes.c_size_t, ctypes.c_void_p
    )
    def note(info, *_):
        paths.append(info[1].decode())
        return 0

    ctypes.PyDLL(None).dl_iterate_phdr(note, None)
    return paths
