"""What a model returns in the place of logits that were never computed."""

from __future__ import annotations

from typing import Any, NoReturn

MESSAGE = (
    "this call's logits were dropped, because the model was fused with keep_logits=False. To get"
    " them, call it without labels, in eval mode or under no_grad, or fuse it again without that"
)


def refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError(MESSAGE)


class DroppedLogits:
    """It is no tensor, so wrappers that cast a model's outputs or hook them pass it by."""

    def __repr__(self) -> str:
        return "<logits dropped by keep_logits=False>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(MESSAGE)

    __torch_function__ = classmethod(refuse)
    __getitem__ = __setitem__ = __len__ = __bool__ = __neg__ = __matmul__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = refuse
