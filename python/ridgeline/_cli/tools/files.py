"""Reads the files that users give the tools. Every failure is a ValueError of one line."""

import codecs
import gzip
import zlib
from pathlib import Path
from typing import Any

import msgspec

MOST_BYTES = 1 << 30
_CHUNK_BYTES = 1 << 24
_GZIP_MAGIC = b"\x1f\x8b"


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot send commands to the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def read_bytes(path: Path) -> bytearray:
    """Returns the file's content, decompressed and without any byte-order mark."""
    content = bytearray()
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
            while chunk := stream.read(_CHUNK_BYTES):
                content += chunk
                if len(content) > MOST_BYTES:
                    raise ValueError(f"{path} holds more than the limit of {MOST_BYTES >> 20} MiB")
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise ValueError(f"{path} is a truncated or damaged gzip file") from None
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return bytearray(content.decode("utf-16", "replace").encode())
    if content.startswith(codecs.BOM_UTF8):
        del content[: len(codecs.BOM_UTF8)]
    return content


def decoded(content: Any, kind: Any, where: object, what: str) -> Any:
    try:
        # Many programs write every number as a float, so 4608.0 may stand for 4608.
        return msgspec.json.decode(content, type=kind, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"{where} is not {what}: {error}") from None


class _Header(msgspec.Struct):
    format: str
    format_version: int


def check_format(content: Any, where: object, what: str, name: str, newest: int) -> None:
    header = decoded(content, _Header, where, what)
    if header.format != name:
        raise ValueError(f"{where} is not {what}: its format is '{header.format}'")
    if not 1 <= header.format_version <= newest:
        raise ValueError(
            f"{where} has format version {header.format_version}, but this release reads up to {newest}"
        )
