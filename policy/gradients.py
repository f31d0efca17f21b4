"""A call names the gradients that it needs with one letter for each tensor, as in `"xw"`."""


def check_gradients(letters: str, among: str) -> None:
    if letters.strip(among):
        raise ValueError(f'gradients must be letters of "{among}", not {letters!r}')
