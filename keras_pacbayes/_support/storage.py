"""Writing files atomically."""

import contextlib
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

FilePath = str | os.PathLike[str]


def write_atomically(path: FilePath, content: str | bytes) -> None:
    with replacing(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


@contextlib.contextmanager
def replacing(path: FilePath, suffix: str = ".tmp") -> Iterator[Path]:
    """Yields a draft to write. `path` is either the old file or the whole new one, at any time."""
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}{suffix}")
    try:
        yield draft
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, os.strerror(error.errno), os.fspath(path)) from error
    finally:
        draft.unlink(missing_ok=True)


def check_writable(path: FilePath, argument: str) -> None:
    """Fails now if `write_atomically` would fail after a long run."""
    target = Path(path).resolve()
    folder = next(parent for parent in target.parents if parent.exists())
    if target.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(
            f"`{argument}` must name a file in a folder that can be written to. "
            f"Received: {os.fspath(path)!r}"
        )


def check_folder(path: FilePath, argument: str) -> None:
    """Fails now unless `path` is a folder that can be written to, or can become one."""
    is_path = isinstance(path, str | os.PathLike)
    target = Path(path if is_path else "").resolve()
    nearest = next(folder for folder in (target, *target.parents) if folder.exists())
    if not (is_path and nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(
            f"`{argument}` must name a folder that can be written to. Received: {path!r}"
        )
