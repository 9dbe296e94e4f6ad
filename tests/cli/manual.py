"""The programs and commands on the manual's pages."""

import re

from tests.emulation.build import ROOT


def blocks(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.S))
