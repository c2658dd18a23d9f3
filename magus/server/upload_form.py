"""A multipart form whose file goes straight to its place, and not through a temporary one."""

import hashlib
from collections.abc import Callable, Collection
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from magus.server.errors import ApiError, refused

_MAX_FIELDS, _MAX_NAME_CHARS = 16, 255


def form_body(fields: dict[str, Any]) -> dict[str, Any]:
    """For /openapi.json. `fields` has the schema of each but the file."""
    properties = {"file": {"type": "string", "format": "binary"}} | fields
    schema = {"type": "object", "required": ["file"], "properties": properties}
    return {"requestBody": {"content": {"multipart/form-data": {"schema": schema}}}}


class UploadForm:
    def __init__(
        self,
        content_type: str,
        names: Collection[str],
        write: Callable[[bytes], object],
        max_field_bytes: int = 256,
    ) -> None:
        """`names` are the fields that it may have besides the file."""
        self._fields: dict[str, bytes] = {}
        self._filename: str | None = None
        self.sha256, self._is_whole = hashlib.sha256(), False
        self._names, self._write, self._name = names, write, ""
        self._max_field_bytes = max_field_bytes
        self._header, self._value = bytearray(), bytearray()
        kind, options = parse_options_header(content_type)
        try:
            if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
                raise FormParserError("it is not multipart/form-data")
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": lambda: setattr(self, "_name", ""),
                    "on_header_field": lambda data, start, end: self._header.extend(
                        data[start:end]
                    ),
                    "on_header_value": lambda data, start, end: self._value.extend(data[start:end]),
                    "on_header_end": self._take_header,
                    "on_part_data": lambda data, start, end: self._take_data(data[start:end]),
                    "on_end": lambda: setattr(self, "_is_whole", True),
                },
            )
        except FormParserError as error:
            raise refused("body", str(error)) from error

    def feed(self, chunk: bytes) -> None:
        try:
            self._parser.write(chunk)
        except FormParserError as error:
            raise refused("body", f"the form is damaged ({error})") from error

    def finish(self) -> tuple[str, dict[str, str]]:
        """The file's name, and the fields that are not empty."""
        if not self._is_whole or self._filename is None:
            raise refused("file", "it is missing or cut off; send it again")
        return self._filename, {k: v.decode(errors="replace") for k, v in self._fields.items() if v}

    def _take_header(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, options = parse_options_header(bytes(self._value))
            self._name = options.get(b"name", b"").decode(errors="replace")
            if self._name in self._fields:
                raise self._refused("it is given twice; send one at a time")
            if len(self._fields) == _MAX_FIELDS:
                raise refused("body", f"it has more than {_MAX_FIELDS} fields")
            if b"filename" in options and self._name not in ("file", *self._names):
                raise self._refused("send the file in the field 'file'")
            self._fields[self._name] = b""
            if self._name == "file":
                name = options.get(b"filename", b"file")
                self._filename = name.decode(errors="replace")[-_MAX_NAME_CHARS:]
        self._header, self._value = bytearray(), bytearray()

    def _take_data(self, data: bytes) -> None:
        if self._name == "file":
            self.sha256.update(data)
            self._write(data)
        elif data and self._name not in self._names:
            raise self._refused("this is not supported; leave it out")
        elif len(value := self._fields.get(self._name, b"") + data) > self._max_field_bytes:
            raise self._refused(f"it is longer than {self._max_field_bytes} bytes")
        else:
            self._fields[self._name] = value

    def _refused(self, cause: str) -> ApiError:
        return refused(self._name.removesuffix("[]")[:_MAX_NAME_CHARS] or "body", cause)
