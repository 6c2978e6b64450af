"""Tile sizes for the quantized matrix product, by format and by the number of rows."""

from typing import NamedTuple


class MatmulTile(NamedTuple):
    """The part of a product that one program computes. Each tile is a compiled kernel variant."""

    rows: int
    outputs: int  # At most `packing.OUTPUT_MULTIPLE`.
    inputs: int  # For each loop iteration: from `packing.CHUNK` to `packing.INPUT_MULTIPLE`.
    warps: int
    stages: int  # How many loop iterations have their loads in flight.
    # Split-K divides a tile's inputs among several programs, until the launch has this many
    # programs. 0 disables split-K.
    max_programs: int


# From a maximum row count to its tile, ascending. The last tile also takes all larger counts.
TileTable = dict[int, MatmulTile]

_EIGHT_BITS: TileTable = {
    16: MatmulTile(16, 64, 128, 4, 4, 528),
    32: MatmulTile(32, 64, 128, 4, 4, 396),
    64: MatmulTile(64, 128, 128, 8, 3, 264),
    256: MatmulTile(128, 128, 64, 8, 4, 132),
    4096: MatmulTile(256, 128, 64, 8, 4, 0),
}
_FOUR_BITS: TileTable = {
    16: MatmulTile(16, 64, 256, 4, 3, 528),
    32: MatmulTile(32, 64, 128, 4, 4, 528),
    64: MatmulTile(64, 128, 128, 8, 3, 264),
    256: MatmulTile(128, 128, 64, 8, 4, 132),
    4096: MatmulTile(256, 128, 64, 8, 4, 0),
}
TILES: dict[str, TileTable] = {
    "fp8": _EIGHT_BITS,
    "fp8_blocks": _EIGHT_BITS,
    "q8_0": _EIGHT_BITS,
    "q4_0": _FOUR_BITS,
    "int4": _FOUR_BITS,
    "mxfp4": _FOUR_BITS,
}
# For every format on AMD's GPUs, which have 64 KiB of shared memory and warps of 64 threads.
ROCM_TILES: TileTable = {
    16: MatmulTile(16, 64, 128, 4, 2, 608),
    64: MatmulTile(64, 64, 64, 4, 2, 304),
    4096: MatmulTile(128, 128, 64, 8, 2, 0),
}
# A float32 model multiplies without tensor cores, for exactness and not for speed.
FLOAT32_TILES: TileTable = {16: MatmulTile(16, 64, 64, 4, 2, 264)}

_MOST_SPLITS = 8
_FEWEST_STEPS = 2  # Each split gets at least this many iterations of the kernel's loop.


def tile_for(table: TileTable, num_rows: int) -> MatmulTile:
    for most_rows, tile in table.items():
        if num_rows <= most_rows:
            return tile
    return table[max(table)]


def count_splits(tile: MatmulTile, num_tiles: int, num_inputs: int) -> int:
    """Return how many programs divide each tile's inputs, so that few rows still fill the GPU."""
    most = min(num_inputs // (tile.inputs * _FEWEST_STEPS), _MOST_SPLITS)
    return max(min(tile.max_programs // num_tiles, most), 1)
