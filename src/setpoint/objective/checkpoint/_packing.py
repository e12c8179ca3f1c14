"""State as bytes in one tensor, with checks that the bytes are those that were saved."""

import io
import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

PAGE = 4096  # a distributed checkpoint loads only into tensors of the size that it saved
SIGNATURE = b"setpoint"


def damaged(finding: str) -> ValueError:
    return ValueError(
        f"state_dict must hold the objective's state as it was saved, but {finding}: it has been "
        "averaged, cast or truncated. Do not cast or average the objective's entries. Copy them "
        "from the latest model, or leave them out and load with strict=False."
    )


def pack(arrays: Mapping[str, np.ndarray]) -> Tensor:
    """A signature, a checksum, a line of JSON with the keys and shapes, and the arrays' bytes."""
    header = json.dumps([[key, array.dtype.str, array.shape] for key, array in arrays.items()])
    body = b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())])
    body += bytes(-(len(SIGNATURE) + 4 + len(body)) % PAGE)
    return to_tensor(SIGNATURE + _checksum(body) + body)


def unpack(packed: bytes) -> dict[str, np.ndarray]:
    """The inverse of `pack`."""
    body = packed[len(SIGNATURE) + 4 :]
    if not body or not packed.startswith(SIGNATURE + _checksum(body)):
        raise damaged("its checksum does not match")
    header, _, data = body.partition(b"\n")
    arrays, offset = {}, 0
    for key, dtype, shape in json.loads(header):
        arrays[key] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[key].nbytes
    return arrays


def archive(state: Mapping[str, Any]) -> np.ndarray:
    """Anything that `torch.load` trusts, as bytes padded so that their number seldom changes."""
    buffer = io.BytesIO()
    torch.save(dict(state), buffer)
    return np.frombuffer(buffer.getvalue() + bytes(-buffer.tell() % PAGE), np.uint8)


def unarchive(archived: bytes) -> dict[str, Any]:
    """The inverse of `archive`."""
    try:
        with zipfile.ZipFile(io.BytesIO(archived)) as files:
            for file in files.infolist():
                if file.CRC:  # `torch.load` does not check it, and `torch.save` may leave it out
                    files.read(file)
    except Exception as error:  # damage to a header raises whatever its parser trips over
        raise damaged("a checksum does not match") from error
    return torch.load(io.BytesIO(archived), map_location="cpu", weights_only=True)


def to_tensor(data: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def to_bytes(packed: object) -> bytes:
    if not isinstance(packed, Tensor) or packed.dtype != torch.uint8:
        found = packed.dtype if isinstance(packed, Tensor) else type(packed).__name__
        raise damaged(f"its bytes are {found} and not torch.uint8")
    return packed.numpy(force=True).tobytes()


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "little")
