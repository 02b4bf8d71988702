"""Finds images, sound and files in data that is about to be recorded, so that they are only named."""

import re
from collections.abc import Mapping
from typing import Any

from bagtag.tracing.records import Media

_KINDS = ("image", "audio", "video")
_BLOCK_TYPES = {
    "image": "image",
    "image_url": "image",
    "input_image": "image",
    "audio": "audio",
    "input_audio": "audio",
    "video": "video",
    "file": "file",
    "input_file": "file",
    "document": "file",
    "media": "file",
    "blob": "file",
    "base64": "file",
}
_MIME_FIELDS = ("mime_type", "mimeType", "media_type")
_DATA_FIELDS = ("base64", "data", "blob", "file_data", "b64_json")

_SHORTEST = 64
"""Text shorter than this is not searched."""
_FILE_SIGNATURES = {
    "iVBORw0KGgo": "image/png",
    "/9j/": "image/jpeg",
    "R0lGOD": "image/gif",
    "JVBERi0": "application/pdf",
    "UklGR": "application/riff",
    "SUQz": "audio/mpeg",
}
_SIGNATURES = tuple(_FILE_SIGNATURES)
_BASE64 = re.compile(r"[A-Za-z0-9+/=_\r\n-]+")
_DATA_URL = re.compile(r";base64,[A-Za-z0-9+/=_-]+")
_QUOTED_FIELD = re.compile(r"""((?:base64|data|blob|b64_json)["']: ?["'])[A-Za-z0-9+/=_-]{200,}""")


def as_data(media: Media) -> dict[str, Any]:
    if isinstance(media.mime_type, str):
        return {"type": media.kind, "mime_type": media.mime_type}
    return {"type": media.kind}


def in_block(fields: Mapping[Any, Any]) -> Media | None:
    """The media that a provider's content block holds. Any other record holds none."""
    block_type = fields.get("type")
    kind = _BLOCK_TYPES.get(block_type) if isinstance(block_type, str) else None
    if kind is None and fields.keys().isdisjoint(_MIME_FIELDS):
        return None
    holder = fields
    if kind is not None:
        # OpenAI nests the data under the block's type, and Anthropic under `source`.
        inner = fields.get(block_type) or fields.get("source")
        if isinstance(inner, dict):
            holder = inner
    mime_type = next((holder[name] for name in _MIME_FIELDS if isinstance(holder.get(name), str)), None)
    if (kind is None and mime_type is None) or (mime_type or "").startswith("text/"):
        return None
    has_data = any(isinstance(holder.get(name), str | bytes) for name in _DATA_FIELDS)
    if not has_data and not (block_type == "blob" and "content" in fields):
        return None
    family = (mime_type or "").partition("/")[0]
    return Media(family if family in _KINDS else kind or "file", mime_type)


def removed_from(text: str) -> str:
    """`text` without the files that are encoded in it: whole, as data URLs, or in JSON."""
    if len(text) < _SHORTEST:
        return text
    if text.startswith(_SIGNATURES) and _BASE64.fullmatch(text, 0, 1024):
        mime_type = next(found for start, found in _FILE_SIGNATURES.items() if text.startswith(start))
        return f"<{mime_type}>"
    # Looking for one character is many times quicker than looking for several.
    if ";" in text and ";base64," in text:
        text = _DATA_URL.sub(";base64,…", text)
    if ":" in text and ('":' in text or "':" in text) and any(name in text for name in _DATA_FIELDS):
        text = _QUOTED_FIELD.sub(r"\1…", text)
    return text
