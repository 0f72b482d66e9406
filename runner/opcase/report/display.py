"""Choosing the console. The terminal's is imported only when needed, since rich is slow to load."""

from opcase.report.console import Console, Style


def console_for(style: Style) -> Console:
    if not style.interactive:
        return Console(style)
    from opcase.report.terminal import Terminal

    return Terminal(style)
