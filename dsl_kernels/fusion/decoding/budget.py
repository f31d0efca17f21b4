"""What one `generate` call may spend on learning and capture, and still end no later than stock's.

Prices are in eager steps of the fused model, since all of this work is the host's and grows with
the model's ops, as such a step does. They are not read from a clock: a replayed step rounds
differently, so the same job would then give other tokens from run to run.
"""

from __future__ import annotations

SURVEY, OBSERVATION, TRIAL = 0.5, 4.0, 16.0
_SAVED_BY_FUSION, _SAVED_BY_REPLAY = 0.25, 0.85
_BUFFERS, _LAUNCHES = 0.25, 1.5


def capture_price(share: float = 1.0) -> float:
    """For a program that has this share of the step's ops."""
    return _BUFFERS + _LAUNCHES * share


class Budget:
    def __init__(self) -> None:
        self._balance = _SAVED_BY_FUSION  # by the prompt's pass
        self._sure_steps = 0

    def begin_step(self, sure_steps: int) -> None:
        """`sure_steps` are those that nothing can stop, this one among them."""
        self._balance += _SAVED_BY_FUSION
        self._sure_steps = sure_steps

    def note_replay(self) -> None:
        self._balance += _SAVED_BY_REPLAY

    def grant(self) -> None:
        """Adds the price of learning and capturing one step."""
        self._balance += 2 * SURVEY + OBSERVATION + TRIAL + capture_price()

    def charge(self, price: float) -> None:
        self._balance -= price

    def buy(self, *prices: float, room: int) -> bool:
        """Pays the first price if it has been saved, or if all of them are sure to be.

        Each is for one step, and the last is a capture. Its graph serves until `room` steps are up.
        """
        steps = min(self._sure_steps, room)
        coming = _SAVED_BY_FUSION * (steps - 1) + _SAVED_BY_REPLAY * (steps - len(prices) + 1)
        is_affordable = prices[0] <= self._balance or sum(prices) <= self._balance + coming
        if is_affordable:
            self.charge(prices[0])
        return is_affordable
