"""How the modelled benchmarks show a launch."""

from dataclasses import replace

from rocke.profiling import Profile

HEADING = "TFLOP/s   GHz  bound by     use  cycles conflicts VGPRs spills"


def main_launch(launches: list[Profile]) -> Profile:
    """The longest, with the time of them all."""
    longest = max(launches, key=lambda launch: launch.seconds)
    return replace(longest, seconds=sum(launch.seconds for launch in launches))


def row(profile: Profile, flops: float) -> str:
    """Use, cycles and conflicts are those of the main loop."""
    loop = profile.loop
    return (
        f"{flops / profile.seconds / 1e12:7.0f} {profile.gigahertz:5.2f}  {profile.bound:9} "
        f"{loop.matrix_use:6.1%} {loop.cycles:7.0f} {loop.bank_conflicts:9.0f} "
        f"{profile.vgprs:5} {profile.spills:6}"
    )
