"""The error raised where a guarantee would not hold."""

from collections.abc import Iterable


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
