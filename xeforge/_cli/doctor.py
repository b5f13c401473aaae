"""`xeforge doctor`."""

from xeforge._cli import options


def doctor(json: options.Json = None) -> None:
    """Show what is installed, what each target and device can do here, and how to mend each gap."""
    from xeforge._driver.doctor import examine
    from xeforge._report import json_report, terminal

    options.check_report_path(json)
    checks = examine()
    terminal.checked(checks)
    options.write_report(json, json_report.checked(checks))
