"""The error raised where a guarantee would not hold."""

import contextlib
from collections.abc import Iterable, Iterator


class CertificationError(ValueError):
    """A guarantee would not hold. `problems` lists each cause with its remedy.

    Args:
        problems: one text or several.
    """

    def __init__(self, problems: str | Iterable[str]) -> None:
        self.problems = (problems,) if isinstance(problems, str) else tuple(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        numbered = (f"  {number}. {text}" for number, text in enumerate(self.problems, 1))
        return "\n".join([f"{len(self.problems)} problems would void the guarantee:", *numbered])


class TargetMissedError(CertificationError):
    """Nothing is wrong with the rows, but no threshold meets the requirement on them."""


@contextlib.contextmanager
def naming(argument: str) -> Iterator[None]:
    """Says which argument a problem is in, where the words for it would suit several."""
    try:
        yield
    except CertificationError as error:
        raise CertificationError(f"In `{argument}`: {text}" for text in error.problems) from error
    except ValueError as error:
        raise ValueError(f"In `{argument}`: {error}") from error
