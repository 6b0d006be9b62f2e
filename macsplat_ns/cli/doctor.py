"""The command that checks an installation."""

from textwrap import indent


def doctor() -> None:
    """Report the device, test rendering on it, and list missing weights and system libraries, each with its fix."""
    from macsplat_ns.checkup import CHECKS

    faults = 0
    for title, check in CHECKS.items():
        print(title)
        for finding in check():
            status = "FAULT" if finding.is_fault else "missing" if finding.fix else "ok"
            print(f"  {status:8}{finding.text}", flush=True)
            if finding.fix:
                print(indent(f"Fix: {finding.fix}", " " * 10))
            faults += finding.is_fault
    if faults:
        raise SystemExit(f"Faults to mend: {faults}")


COMMANDS = {"doctor": doctor}
