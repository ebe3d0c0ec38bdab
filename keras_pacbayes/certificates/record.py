"""What a result's file holds beside its bounds: the files that it was issued on, and a checksum."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from keras_pacbayes._support import documents, storage
from keras_pacbayes.auditing.scope import declared_unseen
from keras_pacbayes.proofs.claim import Evidence

Stored = TypeVar("Stored", bound=Evidence)
Paths = Mapping[str, storage.FilePath | None]
"""By what each file is for, such as "model" or "data"."""


def with_files(result: Stored, paths: Paths) -> Stored:
    """A copy that names the files. Call it before saving."""
    return dataclasses.replace(result, files={**result.files, **describe_files(paths)})


def describe_files(paths: Paths) -> dict[str, dict[str, str]]:
    return {role: _described(Path(path)) for role, path in paths.items() if path}


def _described(path: Path) -> dict[str, str]:
    """A folder or a pipe has no bytes to read again, and so only a name."""
    name = path.absolute().name
    if not path.is_file():
        return {"name": name}
    with path.open("rb") as file:
        return {"name": name, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}


def checksum_of(result: Evidence) -> str:
    """It shows a slip of the hand. It is no signature, since anyone can work it out again."""
    content = {**dataclasses.asdict(result), "checksum": ""}
    # Other programs may write 1.0 back as 1.
    plain = json.loads(
        json.dumps(content),
        parse_int=lambda digits: repr(float(digits)),
        parse_float=lambda digits: repr(float(digits)),
    )
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def content_of(result: Evidence, first: str) -> dict[str, Any]:
    """What is saved, with the field `first` on top for a human reader.

    A checksum that was read is kept, so that saving again does not hide an edit.
    """
    content = {**dataclasses.asdict(result), "checksum": result.checksum or checksum_of(result)}
    return {first: content[first], "requirements": content["requirements"], **content}


def with_its_declaration(result: Stored) -> Stored:
    """Earlier formats said only among the assumptions that the training rows were unknown."""
    if result.prior or any("rows were compared with" in text for text in result.checks):
        return result
    return dataclasses.replace(result, provisos=[*result.provisos, declared_unseen()])


def upgraded(content: dict[str, Any], has_record: bool, path: storage.FilePath) -> dict[str, Any]:
    """`has_record`: whether the file's format has a date, files, requirements and a checksum."""
    if not has_record:
        empty = {"date": "", "files": {}, "requirements": {}, "checksum": "", "seen_inputs": ""}
        return {**empty, **content}
    if not content.get("checksum"):
        raise documents.invalid_entry(path, "checksum")
    return content
