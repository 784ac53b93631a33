"""The time that counts project for an H100 SXM. No constant here was measured on one."""

from benchmarks.projection.driver import SECTOR_BYTES, Counts

CLOCK = 1.755e9
BYTES_PER_SECOND = 0.85 * 3.35e12  # of the peak; nothing stays in the cache between launches
INSTRUCTIONS_PER_CYCLE = 0.7 * 132 * 4  # of the peak of 132 processors with 4 schedulers each
WAVEFRONTS_PER_CYCLE = 0.85 * 132
CYCLES_PER_INSTRUCTION = 4  # of one warp, each of whose instructions waits for the one before
ATOMIC_SECTORS_PER_CYCLE = 32
CYCLES_PER_ATOMIC = 2  # on one sector
GAP_SECONDS = 1.5e-6  # between the nodes of a graph

ASSUMPTIONS = f"""\
A launch takes {GAP_SECONDS * 1e6:g} us plus the largest of these, at {CLOCK / 1e9:g} GHz:
  memory   its distinct bytes at {BYTES_PER_SECOND / 1e12:.2f} TB/s
  issue    its instructions at {INSTRUCTIONS_PER_CYCLE:.0f} a cycle
  L1       {WAVEFRONTS_PER_CYCLE:.0f} shuffles, or 128 bytes of L1 or shared memory, a cycle
  warp     its longest warp at {CYCLES_PER_INSTRUCTION} cycles an instruction
  atomics  {ATOMIC_SECTORS_PER_CYCLE} sectors a cycle, or {CYCLES_PER_ATOMIC} cycles each on one
Left out: the host, uploads, torch's own kernels, and waiting for memory or for other blocks."""


def bounds(counts: Counts) -> dict[str, float]:
    """The seconds that each resource needs for a launch."""
    atomic_cycles = max(
        counts.atomics / ATOMIC_SECTORS_PER_CYCLE, counts.busiest_atomic * CYCLES_PER_ATOMIC
    )
    return {
        "memory": (counts.read + counts.written) * SECTOR_BYTES / BYTES_PER_SECOND,
        "issue": counts.instructions / INSTRUCTIONS_PER_CYCLE / CLOCK,
        "L1": counts.wavefronts / WAVEFRONTS_PER_CYCLE / CLOCK,
        "warp": counts.longest_warp * CYCLES_PER_INSTRUCTION / CLOCK,
        "atomics": atomic_cycles / CLOCK,
    }


def seconds(counts: Counts) -> float:
    return GAP_SECONDS + max(bounds(counts).values())
