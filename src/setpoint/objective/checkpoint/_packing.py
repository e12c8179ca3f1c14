"""A flat dict of arrays as tensors, or as one tensor of bytes, and the proof that it is intact."""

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

Arrays = dict[str, np.ndarray]

FORMAT = 4
PACKED = "_extra_state"  # the key under which a model holds the packed form
SIGNATURE = b"setpoint"
PAGE = 4096  # a distributed checkpoint loads only into tensors of the size that it saved
# These can differ between ranks, and a distributed checkpoint takes each key from any one rank.
UNCHECKED = ("/tally", "/sketch_tally", "/gradient_request", "/target")
# NaN and infinity would make equal checkpoints compare unequal, and sound ones look diverged.
UNMEASURED = float(np.finfo(np.float32).min)


def damaged(finding: str) -> ValueError:
    return ValueError(
        f"state_dict must hold the objective's state as it was saved, but {finding}: it has been "
        "averaged, cast or truncated. Do not cast or average the objective's entries. Copy them "
        "from the latest model, or leave them out and load with strict=False."
    )


def sealed(arrays: Arrays) -> Arrays:
    """`arrays` in finite numbers, with the format and a checksum."""
    finite = {key: np.asarray(np.nan_to_num(x, nan=UNMEASURED)) for key, x in arrays.items()}
    saved = {"format": np.array(FORMAT, np.int64)} | finite
    return saved | {"checksum": _checksum(saved)}


def unsealed(saved: Arrays) -> tuple[int, Arrays]:
    """The format of `saved`, and its arrays as they were before `sealed`."""
    version = int(saved["format"].max(initial=0))
    if version > FORMAT:
        raise ValueError(
            f"state_dict must have format {FORMAT} or earlier, got {version}. A later setpoint "
            "wrote it: upgrade setpoint."
        )
    is_checked = version != 1 or "checksum" in saved or "steps" not in saved
    if is_checked and not np.array_equal(saved.get("checksum", ()), _checksum(saved)):
        raise damaged("its checksum does not match")
    return version, {key: _decoded(x) if x.dtype.kind == "f" else x for key, x in saved.items()}


def arrays_in(state: Mapping[str, Tensor]) -> Arrays:
    """The arrays in a `state_dict()`, or in the one entry that a model holds."""
    if "format" not in state and PACKED not in state:
        raise ValueError(
            f"state_dict must have a 'format', got the keys {list(state)[:5]}. Pass what "
            "Objective.state_dict() returned, not truncated or averaged."
        )
    saved = (torch.float64, torch.float32, torch.int64, torch.uint8)
    for key, tensor in state.items():
        if getattr(tensor, "dtype", None) not in saved:
            raise damaged(f"{key!r} is {getattr(tensor, 'dtype', type(tensor).__name__)}")
    arrays = {key: tensor.numpy(force=True) for key, tensor in state.items()}
    return unpacked(arrays[PACKED].tobytes()) if PACKED in arrays else arrays


def pack(arrays: Arrays) -> Tensor:
    """A signature, a checksum, a line of JSON with the keys and shapes, and the arrays' bytes."""
    header = json.dumps([[key, array.dtype.str, array.shape] for key, array in arrays.items()])
    body = b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())])
    body += bytes(-(len(SIGNATURE) + 4 + len(body)) % PAGE)
    return torch.frombuffer(bytearray(_seal_of(body) + body), dtype=torch.uint8).clone()


def unpacked(packed: bytes) -> Arrays:
    """The inverse of `pack`."""
    if packed.startswith(b"PK"):  # inside a model, format 1 was a `torch.save` archive
        return arrays_in(unarchive(packed))
    body = packed[len(SIGNATURE) + 4 :]
    if not body or not packed.startswith(_seal_of(body)):
        raise damaged("its checksum does not match")
    header, _, data = body.partition(b"\n")
    arrays, offset = {}, 0
    for key, dtype, shape in json.loads(header):
        arrays[key] = np.frombuffer(data, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[key].nbytes
    return arrays


def archive(state: Mapping[str, Any]) -> np.ndarray:
    """Anything that `torch.load` trusts, as bytes padded so that their number seldom changes."""
    torch.save(dict(state), buffer := io.BytesIO())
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


def _decoded(array: np.ndarray) -> np.ndarray:
    unbounded = np.where(abs(array) == np.finfo(array.dtype).max, np.copysign(np.inf, array), array)
    return np.where(array == UNMEASURED, np.nan, unbounded)


def _checksum(saved: Arrays) -> np.ndarray:
    checksum = 0
    for key in sorted(saved):
        if not key.endswith(UNCHECKED) and key != "checksum":
            checksum = zlib.crc32(key.encode() + saved[key].tobytes(), checksum)
    return np.array(checksum, np.int64)


def _seal_of(body: bytes) -> bytes:
    return SIGNATURE + zlib.crc32(body).to_bytes(4, "little")
