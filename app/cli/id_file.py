"""Reads delivery ids from a plain list, or from an export that a spreadsheet has saved again.

Ids are ASCII and only a delivery's starts with `dlv_`, so they are picked out of each line
whatever the file's encoding, separator, quoting or order of columns.
"""

import re
from dataclasses import dataclass
from typing import BinaryIO

from app.errors import Invalid, TooLarge

MAX_BYTES = 512 * 1024 * 1024

# Anything that starts like an id, so that a damaged one is reported and not passed over.
_ID = re.compile(rb"(?<![a-z0-9_])dlv_[a-z0-9_]{0,60}")
_CONTENT = re.compile(rb"[a-z0-9]")


@dataclass(frozen=True)
class IdFile:
    ids: list[str]
    # Lines after the first id that have content and no id. Those before it are headings.
    lines_without_id: list[int]


def read_ids(file: BinaryIO) -> IdFile:
    content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise TooLarge(f"A file of ids may have {MAX_BYTES:,} bytes.")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise Invalid("This is a workbook. Save it as CSV first.")
    found = IdFile([], [])
    # Dropping NULs leaves the ASCII of UTF-16, which Excel and PowerShell write.
    for number, line in enumerate(content.replace(b"\0", b"").lower().splitlines(), start=1):
        ids = _ID.findall(line)
        if len(set(ids)) > 1 and _CONTENT.search(_ID.sub(b"", line)):
            raise Invalid(f"Line {number} has several delivery ids. Keep only the `id` column.")
        if found.ids and not ids and _CONTENT.search(line):
            found.lines_without_id.append(number)
        found.ids.extend(id.decode() for id in ids)
    if not found.ids:
        raise Invalid("This file has no delivery ids. They start with dlv_, in an export's `id`.")
    return found
