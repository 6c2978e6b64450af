"""How the kernel divides a product among programs, by format and by the number of rows."""

from typing import NamedTuple


class MatmulTile(NamedTuple):
    """One compiled variant of the kernel."""

    rows: int
    outputs: int  # At most `packing.OUTPUT_MULTIPLE`.
    inputs: int  # Of one step of the loop: from `packing.CHUNK` to `packing.INPUT_MULTIPLE`.
    warps: int
    stages: int  # Steps whose loads are in flight.
    max_programs: int  # Split-K adds programs up to this total for a launch. 0 disables split-K.


# From a maximum row count to its tile, ascending. The last tile also takes all larger counts.
TileTable = dict[int, MatmulTile]

_EIGHT_BITS: TileTable = {
    16: MatmulTile(16, 64, 128, 4, 4, 528),
    32: MatmulTile(32, 64, 128, 4, 4, 396),
    64: MatmulTile(64, 128, 128, 8, 3, 264),
    256: MatmulTile(128, 128, 64, 8, 4, 132),
    4096: MatmulTile(256, 128, 64, 8, 4, 0),
}
TILES: dict[str, TileTable] = {
    "fp8": _EIGHT_BITS,
    "q8_0": _EIGHT_BITS,
    "q4_0": {
        16: MatmulTile(16, 64, 256, 4, 3, 528),
        32: MatmulTile(32, 64, 128, 4, 4, 528),
        64: MatmulTile(64, 128, 128, 8, 3, 264),
        256: MatmulTile(128, 128, 64, 8, 4, 132),
        4096: MatmulTile(256, 128, 64, 8, 4, 0),
    },
}
# A float32 model multiplies without tensor cores, for exactness and not for speed.
FLOAT32_TILES: TileTable = {16: MatmulTile(16, 64, 64, 4, 2, 264)}

_MOST_SPLITS = 8
_FEWEST_STEPS = 2  # Of a split.


def tile_for(table: TileTable, num_rows: int) -> MatmulTile:
    for most_rows, tile in table.items():
        if num_rows <= most_rows:
            return tile
    return table[max(table)]


def count_splits(tile: MatmulTile, num_tiles: int, num_inputs: int) -> int:
    """Few rows make too few tiles to occupy a GPU, so several programs share a tile's inputs."""
    most = min(num_inputs // (tile.inputs * _FEWEST_STEPS), _MOST_SPLITS)
    return max(min(tile.max_programs // num_tiles, most), 1)
