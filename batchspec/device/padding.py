"""The row counts that a step is padded to on a GPU. Products are probed and tuned for these."""

PART_ROWS = 2048  # more are multiplied in parts, so that only probed row counts occur


def padded_rows(rows: int) -> int:
    step = 32 if rows <= 320 else 64
    step = max(step, 2 ** (rows - 1).bit_length() // 16)  # above 512, eight sizes to an octave
    return max(1, -(-rows // step)) * step


def padded_sizes(most: int) -> list[int]:
    """Ascending, up to the one that holds `most` rows."""
    return sorted({padded_rows(rows) for rows in range(1, most + 1)})
