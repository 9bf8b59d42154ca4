"""Recognises a text that ends in a loop, as a model's does when it is stuck."""

LEAST_COPIES, LEAST_BYTES = 4, 100
# The text's last bytes are looked for earlier in it, and each place suggests a period. The probe is
# short enough to fit twice, a period apart, in any loop.
_PROBE_BYTES, _MOST_PERIODS = 64, 32
_CUT_CHARACTER = "\ufffd".encode()  # The token limit may fall inside a character.


def loop_period(text: bytes) -> int | None:
    """The size of the passage that is repeated back to back up to the text's end, if one is."""
    text = text.removesuffix(_CUT_CHARACTER)
    if len(text) < LEAST_BYTES:
        return None
    probe, last = text[-_PROBE_BYTES:], len(text) - _PROBE_BYTES
    earliest, found = last - len(text) // LEAST_COPIES, last
    for _ in range(_MOST_PERIODS):
        if (found := text.rfind(probe, earliest, found + _PROBE_BYTES - 1)) < 0:
            break
        period = last - found
        loop = text[-max(LEAST_COPIES * period, LEAST_BYTES) :]
        if loop[period:] == loop[:-period]:
            return period
    return None
