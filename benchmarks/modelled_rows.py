"""How the modelled benchmarks show a launch."""

from rocke.profiling import Profile

HEADING = "TFLOP/s   GHz  bound by     use  cycles conflicts VGPRs spills"


def row(profile: Profile, flops: float) -> str:
    """Use, cycles and conflicts are those of the main loop."""
    loop = profile.loop
    return (
        f"{flops / profile.seconds / 1e12:7.0f} {profile.gigahertz:5.2f}  {profile.bound:9} "
        f"{loop.matrix_use:6.1%} {loop.cycles:7.0f} {loop.bank_conflicts:9.0f} "
        f"{profile.vgprs:5} {profile.spills:6}"
    )
