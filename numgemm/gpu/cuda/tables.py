"""Writes commands down as the words of a table, which `player` describes."""

from __future__ import annotations

import ctypes
import functools
import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from numgemm.core.errors import DeviceError
from numgemm.gpu.common.commands import Grid, Tiling
from numgemm.gpu.common.kernel import WORD, Kernel, Needs
from numgemm.gpu.cuda.player import (
    ADDRESS,
    NUMBER,
    Condition,
    Driver,
    Entry,
    Fill,
    Header,
    MapArguments,
    size_of,
)
from numgemm.gpu.cuda.toolchain import driver
from numgemm.gpu.cuda.toolchain.target import STARTS_EARLY
from numgemm.gpu.replay import BoundCommand

_MOST_GROUPS = 2**31 - 1
_CONFIGURATION = "CUlaunchConfig"

_HEADER, _ENTRY = (struct.Struct(f"={len(kind._fields)}q") for kind in (Header, Entry))


class GroupShape(NamedTuple):
    """What the driver is told of a command, apart from its function, its block and how many groups it has."""

    threads: int
    shared_bytes: int
    cluster: int
    is_early: bool  # it may set up while the kernel before it ends

    def describe(self, target: Any) -> None:
        """Sets the fields that a launch's configuration and a node's parameters share, for one cluster."""
        target.gridDimX, target.gridDimY, target.gridDimZ = self.cluster, 1, 1
        target.blockDimX, target.blockDimY, target.blockDimZ = self.threads, 1, 1
        target.sharedMemBytes = self.shared_bytes


def _starting_early() -> Any:
    attribute, known = driver.library().CUlaunchAttribute(), driver.library().CUlaunchAttributeID
    attribute.id = known.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


@functools.cache
def in_clusters(size: int) -> Any:
    attribute = driver.library().CUlaunchAttribute()
    attribute.id = driver.library().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    sides = attribute.value.clusterDim
    sides.x, sides.y, sides.z = size, 1, 1
    return attribute


def _new_structure(name: str) -> tuple[Any, Any]:
    """A structure of the driver's, and its memory. The wrapper embeds one, so its size is enough."""
    kind = getattr(driver.library(), name)
    memory = ctypes.create_string_buffer(kind.__basicsize__)
    return kind(_ptr=ctypes.addressof(memory)), memory


@functools.cache
def offset_of(name: str, field: str) -> int:
    structure, memory = _new_structure(name)
    setattr(structure, field, 1)
    return memory.raw.index(1)


# By the address that tables name it by: each shape, and what keeps its configuration alive.
_configurations: dict[int, tuple[GroupShape, Any, Any]] = {}


@functools.cache
def _configuration(shape: GroupShape) -> int:
    """The address of a launch configuration for a single cluster, on the default stream."""
    launch, memory = _new_structure(_CONFIGURATION)
    attributes = [_starting_early()] * shape.is_early + [in_clusters(shape.cluster)] * (shape.cluster > 1)
    shape.describe(launch)
    launch.attrs, launch.numAttrs = attributes, len(attributes)
    _configurations[launch.getPtr()] = shape, launch, memory
    return launch.getPtr()


@functools.cache
def _driver() -> Any:
    functions = [driver.address_of(name) for name in Driver._fields if name.startswith("cu")]
    offsets = [offset_of(_CONFIGURATION, field) for field in ("gridDimX", "hStream")]
    return (ctypes.c_uint64 * len(Driver._fields))(
        *functions, len(_new_structure(_CONFIGURATION)[1]), *offsets
    )


@functools.cache
def _map_options(itemsize: int, box_width: int) -> tuple[int, ...]:
    cuda = driver.library()
    options = (
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{box_width * itemsize}B"),
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # which fills with zeros
    )
    return tuple(map(int, options))


def _map_arguments(tiling: Tiling) -> MapArguments:
    itemsize, sizes, strides, (width, height, depth) = tiling
    element, *options = _map_options(itemsize, width)
    return MapArguments._make(
        [element, *sizes, *strides, width + (height << 32), depth, 1 + (1 << 32), 1, *options]
    )


def _shape(gpu: driver.Device, needs: Needs, grid: Grid) -> GroupShape:
    shared_bytes = needs.local_bytes if grid.local_bytes is None else grid.local_bytes
    is_early = needs.starts_early and gpu.capability >= STARTS_EARLY
    return GroupShape(int(grid.threads or needs.threads), int(shared_bytes), int(grid.cluster), is_early)


def _command(gpu: driver.Device, bound: BoundCommand) -> tuple[Entry, list[int]]:
    ((_, needs, function), grid, words, numbers_at, patches), bindings, numbers = bound
    if grid.groups > _MOST_GROUPS:
        raise DeviceError(f"the work needs {grid.groups} groups, and a CUDA grid holds {_MOST_GROUPS}")
    spans = range(numbers_at, needs.parameter_bytes, WORD), range(numbers.start, numbers.stop, WORD)
    fills = [Fill(at, NUMBER, 0, offset) for at, offset in zip(*spans, strict=False)]
    size, maps = size_of(Entry) + len(words) * WORD + (len(fills) + len(patches)) * size_of(Fill), []
    for at, (slot, further), tiling in patches:
        array, offset = bindings[slot]
        fills.append(Fill(at, size if tiling else ADDRESS, array, offset + further))
        if tiling:
            maps.append(_map_arguments(tiling))
            size += size_of(MapArguments)
    configuration = _configuration(_shape(gpu, needs, grid))
    block_bytes = max(len(words) * WORD, numbers_at, needs.parameter_bytes)
    entry = Entry(size, function, grid.groups, configuration, block_bytes, len(words), len(fills))
    return entry, [*entry, *words, *itertools.chain(*fills, *maps)]


def write_table(
    gpu: driver.Device, arena_bytes: int, conditions: Sequence[Condition], commands: Iterable[BoundCommand]
) -> list[int]:
    written = [_command(gpu, bound) for bound in commands]
    block_bytes = max([entry.block_bytes for entry, _ in written], default=0)
    header = Header(
        arena_bytes, len(written), block_bytes, len(conditions), ctypes.addressof(_driver()), gpu.context
    )
    return [*itertools.chain(header, *conditions, *[words for _, words in written])]


def read_header(table: bytes) -> Header:
    return Header._make(_HEADER.unpack_from(table))


def read_entries(table: bytes) -> Iterator[tuple[Entry, GroupShape]]:
    header = read_header(table)
    at = size_of(Header) + header.conditions * size_of(Condition)
    for _ in range(header.commands):
        entry = Entry._make(_ENTRY.unpack_from(table, at))
        yield entry, _configurations[entry.configuration][0]
        at += entry.size


@functools.cache
def resident_clusters(gpu: driver.Device, kernel: Kernel, cluster: int) -> int:
    """Fewer than the multiprocessors could hold, where the size of their groups is no multiple of it."""
    _, needs, function = gpu.load(kernel)
    shape = _shape(gpu, needs._replace(starts_early=False), Grid(cluster, cluster))
    with gpu.current():
        return driver.call(
            "cuOccupancyMaxActiveClusters", function, _configurations[_configuration(shape)][1]
        )
