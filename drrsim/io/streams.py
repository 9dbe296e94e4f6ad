"""Streams read to their end. A compressed one has its checksum there, and ITK stops short of it."""

import zlib
from io import BufferedIOBase

CHUNK_BYTES = 1 << 24
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


def count_bytes(file: BufferedIOBase) -> int:
    """How many bytes are left to read."""
    return sum(map(len, iter(lambda: file.read(CHUNK_BYTES), b"")))


def count_inflated_bytes(file: BufferedIOBase) -> int:
    """How many bytes the zlib or gzip stream that starts here holds."""
    inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
    total_bytes = 0
    while not inflater.eof:
        compressed = inflater.unconsumed_tail or file.read(CHUNK_BYTES)
        if not compressed:
            raise EOFError
        total_bytes += len(inflater.decompress(compressed, CHUNK_BYTES))
    return total_bytes
