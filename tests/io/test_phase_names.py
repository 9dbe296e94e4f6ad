import random

import pytest

from drrsim.io.phase_names import name_phases, pattern

TENS = range(0, 100, 10)
PERCENTS = [f"{percent}%" for percent in TENS]
AMPLITUDES = ["0% In", "25% In", "50% In", "75% In", "100% In", "75% Ex", "50% Ex", "25% Ex"]
UNEVEN = ["0% Ex", "15% In", "50% In", "85% In", "100% In", "85% Ex", "50% Ex", "15% Ex"]


@pytest.mark.parametrize(
    ("texts", "names"),
    [
        ([f"P4^P113^S303^I{99 - n:05}, Gated, {n}.0%A" for n in TENS], PERCENTS),
        ([f"T={n}%,PR={(n - 5) % 100}% -> {n + 5}%" for n in TENS], PERCENTS),
        ([f"ASIR 40% 2.5mm, Gated {n},0 %" for n in TENS], PERCENTS),
        ([f"{n}% {'Ex' if n < 50 else 'In'}" for n in TENS], PERCENTS),
        (["0% (max inhale)", "25%", "50% exhale", "75%"], ["0%", "25%", "50%", "75%"]),
        (["0%", "12.5%", "25%", "37%", "50%", "62%", "75%", "88%"], None),
        (["10%", "60%"], None),
        ([f"20240301 s{n}" for n in (301, 302, 303)], ["301", "302", "303"]),
        ([f"Resp 3.0 B30f {name}" for name in AMPLITUDES], AMPLITUDES),
        (UNEVEN[1:] + UNEVEN[:1], None),
        ([f"case1_T{n:02}_s" for n in TENS], list(map(str, TENS))),
        ([f"phase {n}" for n in range(1, 12)], list(map(str, range(1, 12)))),
    ],
)
def test_phases_come_in_breathing_order(texts, names):
    shuffled = random.Random(0).sample(texts, len(texts))
    naming = name_phases(shuffled)
    assert len(set(map(pattern, texts))) == 1
    assert [shuffled[index] for index in naming.order] == texts
    assert (naming.names, naming.gap) == (names or texts, None)


@pytest.mark.parametrize(
    "names", [PERCENTS, AMPLITUDES, [f"{n:02}" for n in TENS], ["0%", "25%", "50%", "75%"]]
)
def test_any_missing_phase_shows(names):
    for index in range(len(names)):
        naming = name_phases(names[:index] + names[index + 1 :])
        assert naming.gap.count("between") == 1


def test_gaps_are_named():
    assert name_phases(["1", "2", "4"]).gap == "a phase is missing between 2 and 4"
    assert "between 100% In and 0% In" in name_phases(AMPLITUDES[:5]).gap


@pytest.mark.parametrize("texts", [["0% a1", "0% a2", "50% a3"], ["a1 b2", "a2 b1"], ["ct", "ct"]])
def test_names_that_give_no_order(texts):
    assert name_phases(texts) is None


@pytest.mark.parametrize(
    "numbers",
    ["20240301 20240412 20240524", "2024-03-01 2024-04-12 2024-05-24", "2022 2023 2024", "0301 0412 0523"],
)
def test_dates_are_no_phases(numbers):
    assert name_phases([f"ct_{number}" for number in numbers.split()]) is None
