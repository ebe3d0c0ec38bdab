"""The limit of --max-gb, which is the same for every form of model and data."""

import zipfile
from pathlib import Path

_BYTES_PER_GB = 2**30


def check_size(path: Path, size: int, most_gb: float) -> None:
    if size > most_gb * _BYTES_PER_GB:
        raise ValueError(
            f"{path} takes {size / _BYTES_PER_GB:.3g} GB or more once unpacked, over the limit of "
            f"{most_gb:g}. If that is expected, raise --max-gb."
        )


def check_archive(path: Path, most_gb: float) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            check_size(path, sum(entry.file_size for entry in archive.infolist()), most_gb)
    except zipfile.BadZipFile:
        raise ValueError(
            f"{path} is cut short, or is not a {path.suffix} file. Save it again."
        ) from None
