"""joblib's pickles, in which each array's bytes follow the object that describes it."""

import math
from typing import Any

from ragbag.core.errors import CheckpointError
from ragbag.formats.checkpoint.pickles import Placeholder, unpickle
from ragbag.formats.checkpoint.rebuild import numpy_tensor, size_of
from ragbag.formats.extents import Extent, Stream

TOO_OLD = "was written by a joblib older than 0.10. Load it with joblib, and dump it again."

# The flag of a numpy type that holds Python objects.
_HAS_OBJECTS = 1


class JoblibArrays:
    """Takes the arrays out of `stream` as the unpickler meets them, and leaves their bytes in `data`."""

    def __init__(self, data: Extent, stream: Stream) -> None:
        self._data, self._stream = data, stream
        self.found = False

    def finish(self, built: Placeholder) -> Any:
        # scikit-learn once had its own copy of joblib, under another name.
        if "joblib.numpy_pickle" not in built.name:
            return built
        if built.short_name != "NumpyArrayWrapper":
            raise CheckpointError(f"the checkpoint {TOO_OLD}")
        self.found = True
        fields, stream = built.attributes, self._stream
        shape, dtype = size_of(fields["shape"]), fields["dtype"]
        if (item_size := _item_size(dtype)) is None:
            return unpickle(stream)
        if fields.get("numpy_array_alignment_bytes") is not None:
            stream.read(stream.read(1)[0])
        values = self._data.part(stream.tell(), math.prod(shape) * item_size, "an array")
        stream.seek(stream.tell() + values.size)
        return numpy_tensor(values, dtype, shape, fields["order"] == "F") or Placeholder("numpy.ndarray", ())


def _item_size(dtype: Placeholder) -> int | None:
    """None for objects and for strings of any length, which joblib writes as another pickle."""
    if dtype.short_name != "dtype" or not dtype.args:
        return None
    size, _, flags = dtype.state[5:8]
    if flags & _HAS_OBJECTS:
        return None
    # A type of one fixed size has it only in its code, such as "f4".
    return size_of([size if size >= 0 else int(dtype.args[0][1:])])[0]
