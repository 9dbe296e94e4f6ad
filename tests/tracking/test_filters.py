import numpy as np
import pytest

from drrsim.tracking.filters import LowPass

TIMES_S = np.arange(300) / 30


def wave(hertz, delay_s=0):
    return np.outer(np.sin(2 * np.pi * hertz * (TIMES_S - delay_s)), (1, 2, 3)) + 100


def live(positions_mm, times_s=TIMES_S):
    low_pass = LowPass(8, 4)
    return np.array([low_pass(*sample) for sample in zip(positions_mm, times_s, strict=True)])


@pytest.mark.parametrize("hertz", [2, 8, 11])
def test_the_gain_is_butterworths(hertz):
    gain = (1 + (np.tan(np.pi * hertz / 30) / np.tan(np.pi * 8 / 30)) ** 8) ** -0.5
    assert live(wave(hertz))[60:240, 0].std() * 2**0.5 == pytest.approx(gain, rel=1e-3)
    assert LowPass(8, 4).both_ways(wave(hertz), TIMES_S)[60:240, 0].std() * 2**0.5 == pytest.approx(
        gain**2, rel=1e-3
    )


def test_the_causal_filter_lags_as_stated_and_the_other_not_at_all():
    delay_s = LowPass(8, 4).delay_s(30)
    assert delay_s == pytest.approx(0.039, abs=0.001)
    assert live(wave(0.25))[30:] == pytest.approx(wave(0.25, delay_s)[30:], abs=1e-3)
    assert LowPass(8, 4).both_ways(wave(0.25), TIMES_S)[30:-30] == pytest.approx(wave(0.25)[30:-30], abs=1e-3)


def test_nothing_is_carried_across_a_gap():
    steps_mm = np.repeat([[0.0] * 3, [np.nan] * 3, [9.0] * 3], 100, axis=0)
    kept = np.isfinite(steps_mm[:, 0])
    assert live(steps_mm[kept], TIMES_S[kept]) == pytest.approx(steps_mm[kept])
    assert LowPass(8, 4).both_ways(steps_mm, TIMES_S) == pytest.approx(steps_mm, nan_ok=True)


def test_slow_frames_pass_unchanged():
    assert np.array_equal(live(wave(3), 2 * TIMES_S), wave(3))
    assert LowPass(8, 4).delay_s(15) == 0


def test_dropped_frames_are_bridged():
    times_s = np.arange(300) / 30
    slow_mm = np.outer(np.sin(times_s), (1, 2, 3))
    noisy_mm, kept = slow_mm + np.resize([0.5, -0.5], 300)[:, None], np.arange(300) % 14 != 7
    low_pass = LowPass(3, 4)
    smoothed_mm = low_pass.both_ways(noisy_mm[kept], times_s[kept])
    assert np.abs(smoothed_mm - slow_mm[kept])[20:-20].max() < 0.25
    live_mm = np.array([low_pass(*one) for one in zip(noisy_mm[kept], times_s[kept], strict=True)])
    assert np.abs(np.diff(live_mm[40:], axis=0)).max() < 0.3
