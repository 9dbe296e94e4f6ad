import numpy as np
import pytest

from drrsim import InputError
from drrsim.motion import Signal, signals

# Noise in twentieths of the amplitude, the largest change, and events a minute.
KINDS = {
    "regular": ((0.5, 1.5), (0.10, 0.15), 1),
    "irregular": ((1.5, 2.5), (0.10, 0.45), 2),
    "erratic": ((2.5, 3.5), (0.10, 0.45), 3),
}


def breaths(signal):
    """Each breath's depth, length and following pause, measured on the samples of a noiseless signal."""
    z, t = signal.position_mm, signal.time_s
    troughs = np.flatnonzero((z[1:-1] < z[:-2]) & (z[1:-1] <= z[2:])) + 1
    resting_s = np.cumsum(z == z.max()) * t[1]
    curvature = (z[troughs - 1] - 2 * z[troughs] + z[troughs + 1]) / t[1] ** 2
    depth = z.max() - z[troughs]
    period = np.pi * np.sqrt(2 * depth / curvature)
    return depth[:-1], period[:-1], np.diff(resting_s[troughs])


def test_sine_and_cos4_match_their_formulas():
    timing = {"amplitude_mm": 12, "period_s": 5, "duration_s": 20, "rate_hz": 10}
    t = np.arange(200) / 10
    sine, cos4 = signals.sine(**timing), signals.cos4(**timing)
    np.testing.assert_array_equal(sine.time_s, t)
    np.testing.assert_allclose(sine.position_mm, 6 * np.cos(2 * np.pi * t / 5), atol=1e-12)
    np.testing.assert_allclose(cos4.position_mm, 6 - 12 * np.cos(np.pi * (t - 2.5) / 5) ** 4, atol=1e-12)
    assert np.median(cos4.position_mm) > 2
    for signal in (sine, cos4):
        np.testing.assert_array_equal(signal.is_inhaling, np.arange(200) % 50 < 25)


@pytest.mark.parametrize(
    ("duration_s", "rate_hz", "count"), [(5000, 5, 25_000), (1.1, 100, 110), (0.01, 5, 1)]
)
def test_sample_count(duration_s, rate_hz, count):
    assert len(signals.sine(amplitude_mm=1, duration_s=duration_s, rate_hz=rate_hz)) == count


@pytest.mark.parametrize("kind", KINDS)
def test_noise_is_white_and_spans_its_range(kind):
    (least, most), levels = KINDS[kind][0], []
    for seed in range(30):
        settings = {"amplitude_mm": 10, "duration_s": 2000, "seed": seed}
        clean = signals.irregular(kind, **settings, noise=False)
        noise = signals.irregular(kind, **settings).position_mm - clean.position_mm
        levels.append(noise.std() * 20 / 10)
        assert abs(np.corrcoef(noise[1:], noise[:-1])[0, 1]) < 0.04
    assert 0.97 * least < min(levels) < least + 0.2
    assert most - 0.2 < max(levels) < 1.03 * most


@pytest.mark.parametrize("kind", KINDS)
def test_events_have_their_size_and_rate(kind):
    _, (least, most), per_minute = KINDS[kind]
    changes, shares = [], []
    for seed in range(12):
        signal = signals.irregular(kind, amplitude_mm=1, duration_s=4000, rate_hz=40, seed=seed, noise=False)
        depth, period, _ = breaths(signal)
        changes.append([np.abs(depth[depth < 1.39] - 1).max(), np.abs(period / 4 - 1).max()])
        shares.append(np.average(np.abs(period - 4) > 0.004, weights=period))
        # No jump: the fastest breath is twice as deep and 45 % shorter.
        assert np.abs(np.diff(signal.position_mm)).max() <= 2 * np.pi / (0.55 * 4) / 40
        assert signal.position_mm.max() == 0.5
    assert least * 0.9 < np.min(changes) < np.max(changes) < most + 0.002
    assert np.max(changes) > most - 0.25 * (most - least)
    # The latest of Poisson events is still running for this share of the time.
    lengths_s = np.random.default_rng(0).normal(10, 5, 100_000).clip(0)
    assert np.mean(shares) == pytest.approx(1 - np.exp(-lengths_s * per_minute / 60).mean(), rel=0.08)


@pytest.mark.parametrize("kind", KINDS)
def test_only_erratic_breathing_has_apnoeas_with_deep_breaths_after_them(kind):
    signal = signals.irregular(kind, amplitude_mm=1, duration_s=60_000, rate_hz=20, noise=False)
    depth, _, pause_s = breaths(signal)
    apnoeas = np.flatnonzero(pause_s[:-1] > 0.5)
    assert len(apnoeas) / 1000 == pytest.approx(0.5 if kind == "erratic" else 0, rel=0.12)
    if kind == "erratic":
        assert (pause_s[apnoeas].mean(), pause_s[apnoeas].std()) == pytest.approx((15, 5), abs=0.6)
        assert (depth[apnoeas + 1].min(), depth[apnoeas + 1].max()) == pytest.approx((1.4, 2), abs=0.02)
        is_resting = (signal.position_mm[:-1] == 0.5) & (signal.position_mm[1:] == 0.5)
        assert not signal.is_inhaling[:-1][is_resting].any()


@pytest.mark.parametrize("name", signals.NAMES)
def test_a_seed_gives_the_same_breathing_at_any_rate_and_length(name):
    short = signals.by_name(name, amplitude_mm=10, duration_s=300, rate_hz=3, seed=7)
    long = signals.by_name(name.upper(), amplitude_mm=10, duration_s=900, rate_hz=30, seed=7)[:9000:10]
    np.testing.assert_allclose(short.position_mm, long.position_mm, atol=1e-9)
    np.testing.assert_array_equal(short.is_inhaling, long.is_inhaling)
    other = signals.by_name(name, amplitude_mm=10, duration_s=300, rate_hz=3, seed=8)
    assert np.array_equal(other.position_mm, short.position_mm) == (name not in KINDS)


@pytest.mark.parametrize("rate_hz", [5, 30])
@pytest.mark.parametrize("kind", KINDS)
def test_direction_is_recovered_from_noisy_positions(kind, rate_hz):
    for seed in range(4):
        settings = {"amplitude_mm": 10, "duration_s": 1000, "rate_hz": rate_hz, "seed": seed}
        clean, noisy = signals.irregular(kind, **settings, noise=False), signals.irregular(kind, **settings)
        found = Signal(noisy.time_s, noisy.position_mm).is_inhaling
        speed = np.gradient(clean.position_mm, clean.time_s)
        assert (found == (speed < 0))[np.abs(speed) > 4].mean() > 0.98
        assert np.diff(found).sum() == pytest.approx(np.diff(clean.is_inhaling).sum(), rel=0.03)


def test_direction_survives_slicing_resampling_and_scaling():
    made = signals.irregular("erratic", amplitude_mm=10, duration_s=200)
    signal = Signal(made.time_s, np.outer(made.position_mm, [-1, 0.5, 1]))
    expected = signal.is_inhaling
    assert [signal[index].is_inhaling[0] for index in range(100)] == expected[:100].tolist()
    np.testing.assert_array_equal(signal[33:700:7].scaled(3).centered().is_inhaling, expected[33:700:7])
    np.testing.assert_array_equal(signal.resampled(15, start_s=10).is_inhaling[::3], expected[50:])


@pytest.mark.parametrize(
    ("position_mm", "expected"),
    [
        ([3], [0]),
        ([3] * 20, [0] * 20),
        ([1, 0], [1, 1]),
        ([0, 1], [0, 0]),
        ([1, 1, 0, 0, 1], [0, 1, 1, 0, 0]),
    ],
)
def test_direction_of_the_shortest_signals(position_mm, expected):
    assert Signal(np.arange(len(position_mm)), position_mm).is_inhaling.tolist() == expected


def test_resampling_is_accurate_and_keeps_the_clock():
    t = 100 + np.cumsum(np.random.default_rng(0).uniform(0.1, 0.25, 300))
    signal = Signal(t, np.outer(np.sin(np.pi * t / 2), [1, -3, 10])).resampled(15, duration_s=20, start_s=3)
    np.testing.assert_allclose(signal.time_s, t[0] + 3 + np.arange(300) / 15)
    assert np.abs(signal.position_mm - np.outer(np.sin(np.pi * signal.time_s / 2), [1, -3, 10])).max() < 0.2


def test_resampling_neither_overshoots_nor_runs_past_the_end():
    step = Signal(np.arange(8) / 10, [0, 0, 0, 0, 5, 5, 5, 5])
    fine = step.resampled(100)
    assert len(fine) == 71
    assert (np.diff(fine.position_mm) >= 0).all()
    assert len(step.resampled(10, duration_s=0.8)) == 8
    assert step[5].resampled(10).position_mm.tolist() == [5]
    with pytest.raises(InputError, match=r"ends after 0\.7 s"):
        step.resampled(10, duration_s=0.81)


def test_scaling_and_centring_ignore_a_cough():
    sine = signals.sine(amplitude_mm=8, duration_s=100)
    position_mm = np.outer(sine.position_mm, [0.5, 0, 1]) + np.array([10, 20, 30])
    position_mm[205, 2] += 40
    signal = Signal(sine.time_s, position_mm).centered().scaled(20)
    np.testing.assert_allclose(
        signal.position_mm[:200], np.outer(sine.position_mm, [1.25, 0, 2.5])[:200], atol=1e-9
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Signal([], []), "1 to"),
        (lambda: Signal([0, 1], [0, np.nan]), "NaN"),
        (lambda: Signal([0, 1, 1], [0, 1, 2]), "must rise"),
        (lambda: Signal([0, 1], np.zeros((2, 2))), "shape"),
        (lambda: Signal([0, 1], [0, 1e6]), "within"),
        (lambda: Signal([0, 1], [1, 1]).scaled(5), "does not move"),
        (lambda: Signal([0, 1], [0, 1]).resampled(5, start_s=2), "start_s"),
        (lambda: Signal([0, 1], [0, 1]).resampled(1e12), "limit"),
        (lambda: signals.sine(amplitude_mm=-1), "amplitude_mm"),
        (lambda: signals.sine(amplitude_mm=1, rate_hz=0), "rate_hz"),
        (lambda: signals.cos4(amplitude_mm=1, period_s=4000), "period_s"),
        (lambda: signals.irregular(amplitude_mm=1, duration_s=1e12, rate_hz=1e-9), "duration_s"),
        (lambda: signals.irregular(amplitude_mm=1, seed=-1), "seed"),
        (lambda: signals.by_name("square", amplitude_mm=1), "sine, cos4, regular"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(InputError, match=message):
        make()
