"""The formats that can be imported. The web process loads this, so it imports no reader."""

from typing import Literal

Format = Literal["hdf5", "zarr", "rlds", "lerobot", "rollyard"]

FILE_FORMATS: dict[str, Format] = {".hdf5": "hdf5", ".h5": "hdf5", ".hdf": "hdf5"}  # those that are one file, by ending
