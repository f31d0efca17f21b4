"""A device-side assertion, as stock's kernels have. The DSL's own exists only in debug builds."""

from cutlass import cute


def fail_assertion(place: str, condition: str) -> None:
    """Fails the kernel. The driver prints both strings, and the next synchronising call raises."""
    texts = "".join(
        f".global .b8 {name}_text[] = {{ {', '.join(map(str, text.encode()))}, 0 }};"
        f".reg .b64 {name}; cvta.global.u64 {name}, {name}_text;"
        for name, text in (("place", place), ("condition", condition))
    )
    cute.arch.inline_ptx(
        "{ .extern .func __assertfail(.param .b64 message, .param .b64 file, .param .b32 line,"
        f".param .b64 function, .param .b64 character_size); {texts}"
        "call __assertfail, (condition, place, 0, place, 1); }"
    )
