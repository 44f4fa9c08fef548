"""Refuses results that would not fit in the host's memory or on its disk."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from interventions.devices.host_memory import host_memory
from interventions.errors import InputError
from interventions.results.frame import Field
from interventions.rounding import ceil_div

# A stored row also has its example and its column, and a streamed field has a checksum.
_INDEX_BYTES, _CHECKSUM_BYTES = 8, 4
_DISK_BLOCK = 4096


def in_memory(fields: Mapping[str, Field], rows: int) -> int:
    """Returns the bytes that the host holds for these rows."""
    return rows * sum(_CHECKSUM_BYTES if f.streamed else f.bytes for f in fields.values())


def on_disk(fields: Mapping[str, Field], rows: int, streamed_rows: int) -> int:
    """Returns the bytes that these rows take in an output folder."""
    blocks = sum(
        ceil_div(f.bytes + _CHECKSUM_BYTES, _DISK_BLOCK) for f in fields.values() if f.streamed
    )
    return in_memory(fields, rows) + rows * _INDEX_BYTES + streamed_rows * blocks * _DISK_BLOCK


def require_memory(needed: int) -> None:
    """Refuses results that are larger than the memory that this process may use."""
    if needed > (memory := host_memory()):
        raise InputError(
            f"The results would take {needed / 1e9:,.1f} GB and this process may use "
            f"{memory / 1e9:.1f} GB. Select or average in record(...), give the sweep an output "
            "folder to stream its records to, or split it."
        )


def require_disk(needed: int, folder: Path) -> None:
    """Refuses to start what would fill the disk."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if needed > (free := shutil.disk_usage(nearest).free):
        raise InputError(
            f"The sweep would write {needed / 1e9:,.2f} GB, and the disk of {folder} has "
            f"{free / 1e9:,.2f} GB free. Make room, choose another folder, or record less."
        )
