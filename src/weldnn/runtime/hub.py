"""Models on the Hugging Face Hub."""

from __future__ import annotations

import posixpath
import re
from pathlib import Path

from weldnn.errors import InputError, InvalidModelError, UnsupportedModelError

_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@([^/]+))?/(.+)")


class HubFile:
    """Downloads hf://owner/repo/path or hf://owner/repo@revision/path. The Hub's client keeps the files."""

    def __init__(self, address: str) -> None:
        match = _ADDRESS.fullmatch(address)
        if match is None:
            raise InputError(f"the address is {address!r}, wanted hf://owner/repo/path/model.onnx")
        self._repository, revision, self._name = match.groups()
        self.path = _download(self._repository, revision, self._name)

    def download_beside(self, location: str) -> None:
        """Another file of the same commit. The client keeps a commit's files in a folder named for it."""
        commit = self.path.parents[self._name.count("/")].name
        _download(self._repository, commit, posixpath.join(posixpath.dirname(self._name), location))


def _download(repository: str, revision: str | None, file: str) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise UnsupportedModelError(
            "hf:// addresses need the extra 'hub': pip install 'weldnn[hub]'"
        ) from None
    try:
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    except Exception as error:
        # The client's errors have no common base, and run to many lines.
        reason = " ".join(str(error).split())[:300]
        raise InvalidModelError(f"cannot download {file!r} from {repository!r}: {reason}") from error
