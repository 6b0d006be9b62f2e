"""The lines of the benchmark's table."""

from dataclasses import dataclass

from benchmarks.measuring import ON_GPU, Timing

HEADER = "| Work | Ours | Peer | Result | Target | Outputs |\n|---|---|---|---|---|---|"


@dataclass(frozen=True)
class Claim:
    words: str
    holds: bool


@dataclass(frozen=True)
class Line:
    work: str
    ours: Timing
    peer: Timing | None = None
    result: str = ""
    """By default, how many times faster than the peer we are."""
    cpu_target: Claim | None = None
    gpu_target: Claim | None = None
    agreement: Claim | None = None

    def text(self, judged: bool) -> str:
        target = self.gpu_target if ON_GPU else self.cpu_target
        cells = (
            self.work,
            _cost(self.ours),
            self.peer and _cost(self.peer),
            self.result or (self.peer and f"{self.peer.seconds / self.ours.seconds:.2f} times as fast"),
            judged and target and f"{target.words}: {'met' if target.holds else 'MISSED'}",
            self.agreement and f"{'' if self.agreement.holds else 'DISAGREE: '}{self.agreement.words}",
        )
        return f"| {' | '.join(cell or '' for cell in cells)} |"


def not_run(work: str, reason: str, target: str = "") -> str:
    return f"| {work} | not run: {reason} | | | {target} | |"


def faster(ours: Timing, peer: Timing, times: float) -> Claim:
    return Claim(f"{times:g} times", peer.seconds >= times * ours.seconds)


def _cost(timing: Timing) -> str:
    memory = f", {timing.peak_bytes / 1e9:.1f} GB" if timing.peak_bytes else ""
    return f"{timing.seconds:.3g} s ({timing.cpu_seconds:.3g} CPU){memory}"
